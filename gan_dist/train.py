"""Train a GAN, alone or under horovodrun, mpirun or srun. The same command again resumes the run."""

import os
import signal
import threading
from collections.abc import Sequence

from gan_dist import cli, console
from gan_dist.job import compile_cache
from gan_dist.job.request import Request
from gan_dist.job.watching import EVENTS, Audience, Relay
from gan_dist.protocol import registry
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import Parser, documented_fields
from gan_dist.settings.schema import flag
from gan_dist.settings.training import AdversarialSettings, PairedSettings, Settings
from gan_dist.supervision import signals


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        console.say(_help([word for word in argv if word not in ("-h", "--help")]))
        return 0
    request = Request(lambda schema, strict: Parser("train", __doc__, schema).given(argv, strict))
    workers = request.ranks_to_start()  # what can be refused without TensorFlow is refused at once
    stop = threading.Event()
    with signals.deferred(stop, signal.SIGUSR1):  # a scheduler's warning may come at any time
        from gan_dist.supervision.orphan import follow_launcher
        from gan_dist.supervision.spawning import train_locally

        if workers:
            return train_locally(workers, argv, stop)
        signals.announce()
        follow_launcher()
        compile_cache.use_for_gpus()
        import_tensorflow(lean=True)
        from gan_dist.job.launch import train

        train(request, stop, Relay(os.environ[EVENTS]) if EVENTS in os.environ else Audience())
    return 0


def _help(argv: Sequence[str]) -> str:
    """The model's own flags are read from its source, since running that would load TensorFlow."""
    name = Parser("train", None, Settings).given(argv, strict=False).get("model", Settings.model)
    source = registry.source_text(registry.canonical(name))
    parser = Parser(
        "train",
        __doc__,
        AdversarialSettings if "Adversarial" in source else PairedSettings if "PairedSettings" in source else Settings,
    )
    parser.conflict_handler = "resolve"
    group = parser.section(f"settings of {name} (--model NAME --help shows another model's)")
    for field, (doc, default) in documented_fields(source, "Settings").items():
        text = f"{doc} (default: {default})" if default not in ("None", "()", "") else doc
        group.add_argument(flag(field), metavar=field.rpartition("_")[2].upper(), help=text.replace("%", "%%"))
    return parser.format_help()


if __name__ == "__main__":
    cli.run(main)
