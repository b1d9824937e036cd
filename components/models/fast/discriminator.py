"""Age-conditional discriminators on the frozen encoder's features, as in Projected GAN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from .encoder import STAGE_CHANNELS
from .filters import blur_images, resize_images

LOGIT_GAIN = 4
LOCAL_GRID_SIZE = 3


class RegionDiscriminator(nn.Module):
    """Returns real/fake logits of shape (batch, knot_count, grid_size ** 2): for each knot age and region."""

    def __init__(
        self, in_channels: int, width: int, knot_count: int, grid_size: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.conv1 = nn.Conv2d(in_channels, width, stride**2, stride, stride // 2)
        self.position_embedding = nn.Parameter(torch.zeros(1, width, 6, 6))
        self.conv2 = spectral_norm(nn.Conv2d(width, width, 4, stride=2, padding=1))
        self.logit_head = nn.Conv2d(width, 1 + knot_count, 1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.conv1(features)
        hidden = functional.leaky_relu(hidden + resize_images(self.position_embedding, hidden.shape[-1]), 0.2)
        # A single patch carries too little age information for a useful gradient, so patches are pooled.
        hidden = functional.adaptive_avg_pool2d(
            functional.leaky_relu(self.conv2(hidden), 0.2), self.grid_size
        )
        logits = LOGIT_GAIN * self.logit_head(hidden).float().flatten(2)
        return logits[:, :1] + logits[:, 1:]


class MultiScaleDiscriminator(nn.Module):
    """Two global heads on the deeper features, then two local ones on the first level and on pixel detail."""

    def __init__(self, width: int, knot_count: int) -> None:
        super().__init__()
        self.global_heads = nn.ModuleList(
            RegionDiscriminator(channels, 2 * width, knot_count, 1) for channels in STAGE_CHANNELS[1:]
        )
        self.local_heads = nn.ModuleList(
            [
                RegionDiscriminator(STAGE_CHANNELS[0], width, knot_count, LOCAL_GRID_SIZE),
                RegionDiscriminator(3, width // 2, knot_count, LOCAL_GRID_SIZE, stride=2),
            ]
        )

    def forward(self, images: Tensor, pyramid: Sequence[Tensor]) -> list[Tensor]:
        high_pass = 16 * (images - blur_images(blur_images(images)))
        inputs = (*pyramid[1:], pyramid[0], high_pass.contiguous(memory_format=torch.channels_last))
        heads = (*self.global_heads, *self.local_heads)
        return [head(features) for head, features in zip(heads, inputs, strict=True)]
