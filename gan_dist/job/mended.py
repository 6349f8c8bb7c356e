"""Tell a resumed run of the recipes that have been mended since its checkpoint was written."""

from gan_dist.inference.compiled import CompiledModel
from gan_dist.output.checkpoint import Checkpoint
from gan_dist.protocol.model import Model, batches_of, draws_of

_EARLIER_RELEASES = ("", "1.0.0")


def mended_since(checkpoint: Checkpoint, model: Model) -> str:
    """A message, or nothing. It comes once, since the run's next checkpoint names this release."""
    if checkpoint.release not in _EARLIER_RELEASES:
        return ""
    s = model.settings
    changes = {
        "the EMA has no warm-up after --init-from": s.init_from,
        "each phase has a real batch of its own": batches_of(model) > draws_of(model),
        "scores draw noise for each picture, and are a new protocol": s.eval_every and CompiledModel(model).has_noise,
    }
    found = "; ".join(change for change, applies in changes.items() if applies)
    return (
        f"This run began under an earlier release. From here on, as in the published recipe: {found}." if found else ""
    )
