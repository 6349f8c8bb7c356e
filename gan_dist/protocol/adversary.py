"""The adversarial objective of one discriminator, for any model to build its phases from."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gan_dist.nn.context import reusing_weights
from gan_dist.nn.losses import ForwardPass, Loss, gradient_squared
from gan_dist.protocol.augmentation import Augmentation
from gan_dist.protocol.model import Losses, Model


@dataclass(frozen=True)
class Adversary:
    """One discriminator's loss, its gradient penalties, and the steering of its augmentation."""

    model: Model
    loss: Loss
    """Such as `nn.Loss.named("hinge")`. Its own gradient penalty has the weight `model.scheduled("penalty_weight")`."""
    augmentation: Augmentation | None = None
    """The one that the model's critic applies."""
    regularisers: Sequence[str] = ()
    """Any of r1 and r2. The gamma of each is the model's setting or schedule of that name."""
    lazy_every: int = 1
    """Above 1, `d_terms` leaves the regularisers to `lazy_losses`, for a phase that runs every so many steps."""
    reuses_weights: bool = False
    """Prepare D's weights once for the real and the fake images. That is faster, and rounds differently."""

    def d_loss(self, forward: ForwardPass) -> tf.Tensor:
        """D's adversarial loss, without penalties."""
        return self.loss.d(forward.real_logits, forward.fake_logits)

    def g_loss(self, forward: ForwardPass) -> tf.Tensor:
        """G's adversarial loss."""
        fake = forward.fake_logits
        return self.loss.g(forward.real_logits if self.loss.relativistic else None, fake)

    def d_terms(self, forward: ForwardPass, d_loss: Callable[[ForwardPass], Losses] | None = None) -> list[Losses]:
        """For `nn.summed("d", *terms)`: the adversarial loss or the terms of `d_loss`, the penalties, and ADA's log."""
        with reusing_weights() if self.reuses_weights else contextlib.nullcontext():
            penalties = self._penalties(forward)
        terms = [d_loss(forward) if d_loss else {"d": self.d_loss(forward)}, penalties]
        if self.augmentation:
            boundary = forward.fake_logits if self.loss.boundary is None else self.loss.boundary
            terms.append(self.augmentation.steer(forward.real_logits - boundary))
        return terms

    def lazy_losses(
        self, critic: Callable[[tf.Tensor], tf.Tensor], reals: tf.Tensor, fakes: Callable[[], tf.Tensor]
    ) -> Losses:
        """The losses of a lazy phase, with their total as lazy. `fakes` is called only for R2."""
        terms = {name: self._regularised(name, critic, reals if name == "r1" else fakes())[1] for name in self.active}
        return {"lazy": self.lazy_every * tf.add_n(list(terms.values())), **terms}

    @functools.cached_property
    def active(self) -> list[str]:
        """The regularisers that have a weight or a schedule."""
        scheduled = self.model.scheduled_values(0.0, 0)
        return [name for name in self.regularisers if name in scheduled or getattr(self.model.settings, name)]

    def _penalties(self, forward: ForwardPass) -> Losses:
        """R1 and R2 share their pass through D with the adversarial loss, so this gives `forward` its logits."""

        def critic(images: tf.Tensor) -> tf.Tensor:
            return forward.critic(images, forward.condition)

        penalties, due = {}, self.active if self.lazy_every == 1 else []
        if "r1" in due:
            forward.real_logits, penalties["r1"] = self._regularised("r1", critic, forward.reals)
        _ = forward.real_logits  # the real images go first, so that each has the same augmentation whatever is due
        if "r2" in due:
            forward.fake_logits, penalties["r2"] = self._regularised("r2", critic, forward.fakes)
        _ = forward.fake_logits
        if self.loss.penalty:
            penalty = self.loss.penalty(critic, forward.reals, forward.fakes)
            penalties["penalty"] = self.model.scheduled("penalty_weight") * penalty
        return penalties

    def _regularised(self, name: str, critic: Any, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits, squared = gradient_squared(critic, images)
        return logits, self.model.scheduled(name) / 2 * squared
