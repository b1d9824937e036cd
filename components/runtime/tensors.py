"""The dtype, value range and memory layout of images and networks."""

import torch
from torch import Tensor, nn

CPU_PIXELS_PER_PASS, GPU_PIXELS_PER_PASS = 2**18, 2**21


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def create_autocast(device: torch.device, precision: str = "auto") -> torch.autocast:
    """Return the autocast context for `precision`, a value of `compute.precision`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=resolve_precision(device, precision) == "bf16")


def resolve_precision(device: torch.device, precision: str) -> str:
    """Return `precision`, with `auto` replaced by `bf16` or `float32`."""
    if precision != "auto":
        return precision
    return "bf16" if has_bf16(device) else "float32"


def move_to_device[Network: nn.Module](network: Network, device: torch.device | str) -> Network:
    """Move `network` to `device` in channels-last layout, in place, and return it."""
    return network.to(device).to(memory_format=torch.channels_last)


def select_batch_size(device: torch.device, image_size: int) -> int:
    """Return how many images of `image_size` pixels to infer at once. More would overflow a CPU's cache."""
    return max(1, (GPU_PIXELS_PER_PASS if device.type == "cuda" else CPU_PIXELS_PER_PASS) // image_size**2)


def normalize_images(pixels: Tensor) -> Tensor:
    """Convert uint8 NHWC `pixels` to channels-last float32 NCHW in [-1, 1]."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def denormalize_images(images: Tensor) -> Tensor:
    """Convert NCHW `images` in [-1, 1] to uint8 NHWC."""
    pixels = ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
    return pixels.permute(0, 2, 3, 1).contiguous()
