"""Pretrained image networks from timm."""

from typing import Any

import timm
import timm.data
import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from ..errors import FaceageError


class Backbone(nn.Module):
    """The timm network `name`, adapted to inputs in [-1, 1]. `options` go to `timm.create_model`."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool, **options: Any) -> None:
        super().__init__()
        try:
            overlay = _find_cached_weights(name) if pretrained else None
            self.network: Any = timm.create_model(name, pretrained, pretrained_cfg_overlay=overlay, **options)
        except Exception as error:  # The hub's client has many exception types of its own.
            raise FaceageError(
                f"The timm network {name} could not be loaded ({str(error)[:200]}). "
                "Check its name, and that huggingface.co can be reached or HF_HOME holds a copy."
            ) from error
        data_config = timm.data.resolve_model_data_config(self.network)
        self.input_size: int = data_config["input_size"][-1]
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(data_config[key])[:, None, None])

    def forward(self, images: Tensor) -> Any:
        return self.network(self.standardize_images(images))

    def standardize_images(self, images: Tensor) -> Tensor:
        """Convert `images` in [-1, 1] to the mean and standard deviation that the network was trained on."""
        return ((images + 1) / 2 - self.mean) / self.std


def _find_cached_weights(name: str) -> dict[str, Any] | None:
    """Return a timm config overlay for the cached file, so that loading it makes no request to the hub."""
    config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if not (config and config.hf_hub_id):
        return None
    path = try_to_load_from_cache(config.hf_hub_id, config.hf_hub_filename or "model.safetensors")
    return {"file": path, "custom_load": False} if isinstance(path, str) else None
