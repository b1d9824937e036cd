"""MTCNN's three networks, with facenet-pytorch's weights. That package takes two seconds to import."""

import torch
from torch import Tensor
from torch.nn import functional

from .legacy_weights import read_mtcnn_weights

# The pooling kernel after each of the first layers, and the heads: box offsets, landmarks (O-Net), scores.
ARCHITECTURES = {
    "pnet": ((2,), ("conv4_2", "conv4_1")),
    "rnet": ((3, 3), ("dense5_2", "dense5_1")),
    "onet": ((3, 3, 2), ("dense6_2", "dense6_3", "dense6_1")),
}


class MtcnnNetwork:
    """The network `name`, a key of `ARCHITECTURES`, on `device`."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.pool_sizes, self.head_names = ARCHITECTURES[name]
        self.weights = {
            key: tensor.to(device, memory_format=torch.channels_last)
            if tensor.dim() == 4
            else tensor.to(device)
            for key, tensor in read_mtcnn_weights(name).items()
        }
        self.depth = sum(key.startswith("prelu") for key in self.weights)

    def __call__(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return each head's output for the normalized images `features`. The last is the softmax."""
        for layer_number in range(1, self.depth + 1):
            layer_type = "conv" if f"conv{layer_number}.weight" in self.weights else "dense"
            features = self._apply_layer(f"{layer_type}{layer_number}", features)
            features = functional.prelu(features, self.weights[f"prelu{layer_number}.weight"])
            if layer_number <= len(self.pool_sizes):
                features = functional.max_pool2d(
                    features, self.pool_sizes[layer_number - 1], 2, ceil_mode=True
                )
        *regressions, scores = (self._apply_layer(head, features) for head in self.head_names)
        return *regressions, scores.softmax(1)

    def _apply_layer(self, name: str, features: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if weight.dim() == 4:
            return functional.conv2d(features, weight, bias)
        # The weights expect features flattened in (width, height, channel) order.
        return functional.linear(features.transpose(1, -1).flatten(1), weight, bias)
