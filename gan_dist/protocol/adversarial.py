"""The base class for a GAN of one generator and one discriminator, of any architecture."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.nn.losses import LOSSES, ForwardPass, Loss, summed
from gan_dist.protocol.adversary import Adversary
from gan_dist.protocol.augmentation import Augmentation
from gan_dist.protocol.model import Batch, Losses, Model, Optimizer, Phase
from gan_dist.settings.training import AdversarialSettings


class AdversarialModel(Model):
    """A GAN of one generator (G) and one discriminator (D).

    Subclass this and write `generator` and `discriminator`. Every loss, penalty and augmentation comes with it.
    """

    settings: AdversarialSettings
    Settings: ClassVar[type[AdversarialSettings]] = AdversarialSettings
    named_losses: ClassVar[Mapping[str, Loss]] = LOSSES
    """The losses that --loss can choose, by name."""

    def generator(self) -> keras.Model:
        """Build the generator, which maps z, or [z, labels] if `conditional`, to images in [-1, 1]."""
        raise NotImplementedError

    def discriminator(self) -> keras.Model:
        """Build the discriminator, which maps images, or [images, labels] if `conditional`, to logits.

        It may give one logit an image, or several, over which the loss is averaged.
        """
        raise NotImplementedError

    def generate_for_training(self, z: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Generate the fake images that the discriminator sees in training."""
        return self.networks["generator"]([z, labels] if self.conditional else z, training=True)

    def discriminator_inputs(self, images: tf.Tensor) -> Any:
        """Map augmented images to the discriminator's input, such as pretrained features. By default, unchanged."""
        return images

    def critic(self, images: tf.Tensor, condition: Any) -> tf.Tensor:
        """Augment the images and return the discriminator's float32 logits for them. `condition` is their labels."""
        count, inputs = images.shape[0], self.discriminator_inputs(self._augmentation(images))
        logits = self.networks["discriminator"]([inputs, condition] if self.conditional else inputs, training=True)
        return tf.reshape(tf.cast(logits, tf.float32), [count] if logits.shape.num_elements() == count else [count, -1])

    def d_loss(self, forward: ForwardPass) -> Losses:
        """The terms of D's loss by name, without the gradient penalties. Each is logged, and the total as d."""
        return {"d": self._adversary.d_loss(forward)}

    def g_loss(self, forward: ForwardPass) -> Losses:
        """The terms of G's loss by name. Each is logged, and the total as g."""
        return {"g": self._adversary.g_loss(forward)}

    @property
    def penalised(self) -> bool:
        """Whether D has a gradient penalty. The penalty is per sample, so D must then have no batch norm."""
        return bool(self._adversary.loss.penalty or self._adversary.active)

    @classmethod
    def complete(cls, settings: Any, classes: int) -> Any:
        loss_of(cls, settings)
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
        self._augmentation.build()

    def phases(self, stage: int) -> Sequence[Phase]:
        self._check_hooks()
        s = self.settings
        d, g = {"d": "discriminator"}, {"g": "generator"}
        lazy = [Phase(self._lazy_losses, {"lazy": "discriminator"}, every=s.lazy_every)] if s.lazy_every > 1 else []
        if s.updates == "simultaneous":
            return [Phase(self._both_losses, d | g), *lazy]
        return [Phase(self._d_losses, d, repeat=s.n_critic), *lazy, Phase(self._g_losses, g)]

    @functools.cached_property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self)

    @functools.cached_property
    def _adversary(self) -> Adversary:
        loss, lazy_every = loss_of(type(self), self.settings), self.settings.lazy_every
        return Adversary(self, loss, self._augmentation, ("r1", "r2"), lazy_every, reuses_weights=True)

    def _both_losses(self, batch: Batch) -> Losses:
        forward = self._forward(batch)
        return self._of_d(forward) | self._of_g(forward)

    def _d_losses(self, batch: Batch) -> Losses:
        return self._of_d(self._forward(batch))

    def _g_losses(self, batch: Batch) -> Losses:
        return self._of_g(self._forward(batch))

    def _lazy_losses(self, batch: Batch) -> Losses:
        return self._adversary.lazy_losses(
            lambda images: self.critic(images, batch.labels), batch.images, lambda: self._fakes(batch)
        )

    def _forward(self, batch: Batch) -> ForwardPass:
        return ForwardPass(self.critic, batch.images, self._fakes(batch), batch.labels)

    def _fakes(self, batch: Batch) -> tf.Tensor:
        """Fakes take the real images' labels, so that each class is generated as often as it occurs in the data."""
        return tf.cast(self.generate_for_training(self.latents(), batch.labels), tf.float32)

    def _of_d(self, forward: ForwardPass) -> Losses:
        return summed("d", *self._adversary.d_terms(forward, self.d_loss))

    def _of_g(self, forward: ForwardPass) -> Losses:
        return summed("g", self.g_loss(forward))

    def _check_hooks(self) -> None:
        for name in ("critic", "d_loss", "g_loss"):
            own, arguments = getattr(self, name), [*inspect.signature(getattr(AdversarialModel, name)).parameters][1:]
            try:
                if isinstance(own, keras.Layer):
                    raise TypeError
                inspect.signature(own).bind(*arguments)
            except TypeError:
                raise UsageError(
                    f"The model's `{name}` must be a method that takes ({', '.join(arguments)}). "
                    "If it is meant for something else, rename it."
                ) from None


def loss_of(model_class: type[AdversarialModel], settings: AdversarialSettings) -> Loss:
    if settings.loss not in model_class.named_losses:
        raise UsageError(f"--loss cannot be {settings.loss!r}. Choose from: {', '.join(model_class.named_losses)}.")
    return model_class.named_losses[settings.loss]
