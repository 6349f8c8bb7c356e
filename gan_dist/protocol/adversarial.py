"""The game of one generator against one discriminator, for any pair of networks."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.nn.ada import AdaptiveAugment
from gan_dist.nn.augment import augment
from gan_dist.nn.context import reusing_weights
from gan_dist.nn.losses import LOSSES, Critic, gradient_squared
from gan_dist.protocol.model import Batch, Losses, Model, Optimizer, Phase
from gan_dist.settings.training import AdversarialSettings


class AdversarialModel(Model):
    """Subclass this and write `generator` and `discriminator`. Every loss, penalty and augmentation comes with it."""

    Settings: ClassVar[type[AdversarialSettings]] = AdversarialSettings

    def generator(self) -> keras.Model:
        """From z, or [z, labels] if `conditional`, to images in [-1, 1]."""
        raise NotImplementedError

    def discriminator(self) -> keras.Model:
        """From images, or [images, labels] if `conditional`, to one logit each, or several to average over."""
        raise NotImplementedError

    def generate_for_training(self, z: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The images that D is shown."""
        return self.networks["generator"]([z, labels] if self.conditional else z, training=True)

    def discriminator_inputs(self, images: tf.Tensor) -> Any:
        """What D gets in place of the augmented images."""
        return images

    @property
    def penalised(self) -> bool:
        """Whether D has a gradient penalty. That is per sample, so D must then have no batch norm."""
        return bool(LOSSES[self.settings.loss].penalty or self.settings.r1 or self.settings.r2)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        if settings.n_critic > 1 and settings.updates == "simultaneous":
            raise UsageError("--n-critic above 1 needs --updates alternating: D's extra updates come before G's.")
        if settings.lazy_every > 1 and not (settings.r1 or settings.r2):
            raise UsageError("--lazy-every spaces out R1 and R2. Give --r1 or --r2 as well.")
        return settings.with_defaults(
            updates="alternating" if settings.n_critic > 1 else "simultaneous", lr_g=2e-4, lr_d=2e-4
        )

    def build(self) -> None:
        s = self.settings
        self.networks = {"generator": self.generator(), "discriminator": self.discriminator()}
        self.optimizers = {
            name: Optimizer(keras.optimizers.Adam(rate, s.beta1, s.beta2, global_clipnorm=s.clip_norm or None), [name])
            for name, rate in (("generator", s.lr_g), ("discriminator", s.lr_d))
        }
        if "ada" in s.augment:
            self.state["ada"] = AdaptiveAugment(s.ada_target, s.batch_size / s.ada_images * (5 if s.init_from else 1))

    @property
    def _ada(self) -> AdaptiveAugment:
        if "ada" not in self.state:
            raise UsageError("--augment ada needs the state that AdversarialModel.build makes. Call that in `build`.")
        return self.state["ada"]

    def phases(self, stage: int) -> Sequence[Phase]:
        s = self.settings
        d, g = {"d": "discriminator"}, {"g": "generator"}
        lazy = [Phase(self._lazy_losses, {"lazy": "discriminator"}, every=s.lazy_every)] if s.lazy_every > 1 else []
        if s.updates == "simultaneous":
            return [Phase(self._both_losses, d | g), *lazy]
        return [Phase(self._d_losses, d, repeat=s.n_critic), *lazy, Phase(self._g_losses, g)]

    def _critic(self, batch: Batch) -> Critic:
        def logits(images: tf.Tensor) -> tf.Tensor:
            images = self._ada(images) if "ada" in self.settings.augment else images
            count, images = images.shape[0], self.discriminator_inputs(augment(images, self.settings.augment))
            inputs = [images, batch.labels] if self.conditional else images
            values = tf.cast(self.networks["discriminator"](inputs, training=True), tf.float32)
            return tf.reshape(values, [count] if values.shape.num_elements() == count else [count, -1])

        return logits

    def _fakes(self, batch: Batch) -> tf.Tensor:
        """They take the real images' labels, so that each class is drawn as often as it occurs."""
        return tf.cast(self.generate_for_training(self.latents(), batch.labels), tf.float32)

    def _both_losses(self, batch: Batch) -> Losses:
        s, loss, critic, fakes = self.settings, LOSSES[self.settings.loss], self._critic(batch), self._fakes(batch)
        eager_penalties = s.lazy_every == 1
        with reusing_weights():
            real, r1 = _judge(critic, batch.images, s.r1 * eager_penalties)
            fake, r2 = _judge(critic, fakes, s.r2 * eager_penalties)
            penalties = {name: value for name, value in (("r1", r1), ("r2", r2)) if value is not None}
            if loss.penalty:
                penalties["penalty"] = s.penalty_weight * loss.penalty(critic, batch.images, fakes)
        losses = {"d": sum(penalties.values(), _each(loss.d(real, fake))), "g": _each(loss.g(real, fake)), **penalties}
        if "ada" in s.augment:
            losses |= self._ada.steer(real - (fake if loss.boundary is None else loss.boundary))
        return losses

    def _d_losses(self, batch: Batch) -> Losses:
        return {name: value for name, value in self._both_losses(batch).items() if name != "g"}

    def _g_losses(self, batch: Batch) -> Losses:
        critic = self._critic(batch)
        fake = critic(self._fakes(batch))
        real = critic(batch.images) if self.settings.loss == "rpgan" else None
        return {"g": _each(LOSSES[self.settings.loss].g(real, fake))}

    def _lazy_losses(self, batch: Batch) -> Losses:
        s, critic = self.settings, self._critic(batch)
        penalties = {"r1": _judge(critic, batch.images, s.r1)[1]} if s.r1 else {}
        if s.r2:
            penalties["r2"] = _judge(critic, self._fakes(batch), s.r2)[1]
        return {"lazy": s.lazy_every * tf.add_n(list(penalties.values())), **penalties}


def _each(losses: tf.Tensor) -> tf.Tensor:
    return losses if losses.shape.rank == 1 else tf.reduce_mean(losses, axis=1)


def _judge(critic: Critic, images: tf.Tensor, gamma: float) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The logits and, from the same forward pass, the penalty on their gradient."""
    if not gamma:
        return critic(images), None
    logits, squared = gradient_squared(critic, images)
    return logits, gamma / 2 * squared
