"""StyleGAN2 with consistency regularisation (Zhang et al., 2020): gan-dist train --model examples/consistency.py"""

from typing import Any

from gan_dist import nn
from gan_dist.models.stylegan2 import StyleGAN2


class ConsistentStyleGAN2(StyleGAN2):
    def d_loss(self, forward: nn.ForwardPass) -> dict[str, Any]:
        moved = nn.diff_augment(nn.random_flip(forward.reals), ["translation"])
        change = self.critic(moved, forward.condition) - forward.real_logits
        return super().d_loss(forward) | {"consistency": 10 * change**2}
