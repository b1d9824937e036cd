"""The ACGAN paper's channel attention, and the alternatives in its Table 11."""

import torch
from torch import Tensor, nn

from ..settings import AttentionType

REDUCTION_RATIO = 16


class ChannelAttention(nn.Module):
    """Equations 1 to 3. `se` (squeeze-and-excitation) omits max pooling, and `cbam` adds a spatial gate."""

    def __init__(self, channels: int, attention_type: AttentionType) -> None:
        super().__init__()
        self.uses_max_pooling = attention_type != "se"
        hidden_size = max(1, channels // REDUCTION_RATIO)
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden_size), nn.ReLU(), nn.Linear(hidden_size, channels)
        )
        self.spatial_gate = nn.Conv2d(2, 1, 7, padding=3) if attention_type == "cbam" else None

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.permute(0, 2, 3, 1).flatten(1, 2)  # Keeps the gradients channels-last.
        logits = self.gate(pixels.mean(1))
        if self.uses_max_pooling:
            logits = logits + self.gate(pixels.max(1).values)  # It has a faster backward than `amax`.
        features = features * torch.sigmoid(logits)[:, :, None, None]
        if self.spatial_gate is None:
            return features
        channel_statistics = torch.stack([features.mean(1), features.amax(1)], 1)
        return features * torch.sigmoid(self.spatial_gate(channel_statistics))


def build_attention(channels: int, attention_type: AttentionType) -> nn.Module:
    """Return the attention layer for features with `channels`, or the identity for `none`."""
    return nn.Identity() if attention_type == "none" else ChannelAttention(channels, attention_type)
