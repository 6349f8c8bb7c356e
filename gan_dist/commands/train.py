"""Train a GAN, alone or under horovodrun, mpirun or srun. The same command again resumes the run."""

import os
import threading
from collections.abc import Sequence

from gan_dist import cli, console
from gan_dist.distributed.supervision import signals
from gan_dist.job import compile_cache, relay
from gan_dist.job.request import Request
from gan_dist.job.user_callbacks import UserCallbacks
from gan_dist.protocol import registry
from gan_dist.run_storage.folder import RunFolder
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import Parser
from gan_dist.settings.layers import preset_values
from gan_dist.settings.schema import annotations
from gan_dist.settings.training import AdversarialSettings, Settings


def main(argv: Sequence[str]) -> int:
    words = [word for word in argv if word not in ("-h", "--help")]
    request = Request(lambda schema, strict: Parser("train", __doc__, schema).given(words, strict))
    if len(words) < len(argv):
        console.say(_help(request))
        return 0
    workers = request.ranks_to_start()  # what can be refused without TensorFlow is refused at once
    stop = threading.Event()
    with signals.deferred(stop, *signals.WARNING):  # a scheduler's warning may come at any time
        from gan_dist.distributed.supervision.orphan import follow_launcher
        from gan_dist.distributed.supervision.spawning import train_locally

        if workers:
            return train_locally(workers, argv, stop)
        signals.announce()
        follow_launcher()
        compile_cache.use_for_gpus()
        import_tensorflow(lean=True)
        from gan_dist.job.launch import train

        train(request, stop, relay.Relay(os.environ[relay.FOLDER]) if relay.FOLDER in os.environ else UserCallbacks())
    return 0


def _help(request: Request) -> str:
    """Only the help of one model has to load it, and with it TensorFlow."""
    given = request.given()
    if not given.keys() & {"model", "preset"} or given.get("model") == registry.AUTO:
        by_model = annotations(AdversarialSettings).keys() - annotations(Settings).keys()
        parser = Parser("train", __doc__, AdversarialSettings, defaults=dict.fromkeys(by_model))
        parser.epilog = "These vary with the model. --model NAME --help shows all of its flags, with its defaults."
        return parser.format_help()
    name, preset = given.get("model", Settings.model), given.get("preset", Settings.preset)
    model = registry.find(request.named_model(name, RunFolder(request.general()["out"])))
    defaults = preset_values(model.Settings, model.presets, preset) | {"model": None, "preset": None}
    about = f"The defaults are those of {name}'s preset {preset}. Its presets: {', '.join(model.presets)}."
    return Parser("train", f"{__doc__}\n{about}", model.Settings, defaults=defaults).format_help()


if __name__ == "__main__":
    cli.run(main)
