"""Faster equivalents of stock layers. This is the only device-specific model code.

Each class replaces the class of an existing layer, so parameters and state_dict keys stay the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional, grad

from ..runtime.tensors import move_to_device

MAX_OUTPUT_CHANNELS = 4
MIN_WIDE_CHANNELS = 1024
MIN_CHANNELS_FIRST_GRADIENT_CHANNELS = 128


def optimize_layers[Network: nn.Module](network: Network, device: torch.device | str) -> Network:
    """Move `network` to `device` and give its layers their fastest implementation there, in place."""
    is_cpu = torch.device(device).type == "cpu"
    for layer in network.modules():
        if type(layer) is nn.InstanceNorm2d and not layer.track_running_stats:
            layer.__class__ = CpuInstanceNorm if is_cpu else CudaInstanceNorm
        elif type(layer) is nn.Conv2d and _is_dense_and_square(layer):
            keeps_size = layer.stride[0] == 1 and layer.padding[0] == (layer.kernel_size[0] - 1) / 2
            if (
                keeps_size
                and layer.kernel_size[0] > 1
                and layer.out_channels <= MAX_OUTPUT_CHANNELS < layer.in_channels + 1
            ):
                layer.__class__ = PixelShuffleConv
            elif is_cpu and layer.padding_mode == "reflect":
                layer.__class__ = CpuReflectionConv
            elif is_cpu and layer.out_channels >= MIN_WIDE_CHANNELS:
                layer.__class__ = CpuWideConv
    return move_to_device(network, device)


def _is_dense_and_square(layer: nn.Conv2d) -> bool:
    is_square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
    return is_square and {layer.groups, *layer.dilation} == {1} and layer.padding_mode in ("zeros", "reflect")


class CpuInstanceNorm(nn.InstanceNorm2d):
    """Uses the batch normalization kernel on each image, which is over twice as fast on a CPU.

    It returns a view. An in-place activation on it would copy the gradient to another layout and back.
    """

    def forward(self, features: Tensor) -> Tensor:
        images = [
            functional.batch_norm(
                image.flatten(0, 1), None, None, self.weight, self.bias, training=True, eps=self.eps
            )
            for image in features.permute(0, 2, 3, 1).unbind()
        ]
        batch = torch.stack(images) if len(images) > 1 else images[0][None]
        return batch.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)


class CudaInstanceNorm(nn.InstanceNorm2d):
    """When compiled, uses plain arithmetic, which Inductor fuses and keeps channels-last."""

    def forward(self, features: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return functional.group_norm(features, self.num_features, self.weight, self.bias, self.eps)
        variance, mean = torch.var_mean(features.float(), (2, 3), correction=0, keepdim=True)
        output = (features - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            output = output * self.weight[:, None, None] + self.bias[:, None, None]
        return output.to(features.dtype)


class PixelShuffleConv(nn.Conv2d):
    """Computes 2x2 output pixels at once, because a few output channels leave the vector units idle."""

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[2] % 2 or features.shape[3] % 2:
            return super().forward(features)
        shifted = [functional.pad(self.weight, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
        weight = torch.stack(shifted, 1).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        padding = int(self.padding[0])
        if self.padding_mode == "reflect":
            features = _pad_by_reflection(features, padding)
            padding = 0
        bias = None if self.bias is None else self.bias.repeat_interleave(4)
        return functional.pixel_shuffle(functional.conv2d(features, weight, bias, 2, padding), 2)


class CpuReflectionConv(nn.Conv2d):
    """Pads in the input's dtype. In float32, a wide layer computes its weight gradient channels-first."""

    def forward(self, features: Tensor) -> Tensor:
        padded = _pad_by_reflection(features, int(self.padding[0]))
        is_wide = self.in_channels >= MIN_CHANNELS_FIRST_GRADIENT_CHANNELS
        if is_wide and self.training and not torch.is_autocast_enabled("cpu"):
            return ChannelsFirstWeightGradient.apply(padded, self.weight, self.bias, self.stride)
        return functional.conv2d(padded, self.weight, self.bias, self.stride)


class ChannelsFirstWeightGradient(torch.autograd.Function):
    """An unpadded convolution. With AVX2, oneDNN's channels-last weight gradient takes twice as long."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor | None, stride: Any) -> Tensor:
        context.save_for_backward(features, weight)
        context.stride = stride
        return functional.conv2d(features, weight, bias, stride)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = context.saved_tensors
        _, needs_weight, needs_bias, _ = context.needs_input_grad
        weight_gradient = None
        if needs_weight:
            weight_gradient = grad.conv2d_weight(
                features.contiguous(), weight.shape, gradient.contiguous(), context.stride
            )
        input_gradient = grad.conv2d_input(features.shape, weight, gradient, context.stride)
        return input_gradient, weight_gradient, gradient.sum((0, 2, 3)) if needs_bias else None, None


class CpuWideConv(nn.Conv2d):
    """In bf16, multiplies by image patches (im2col). oneDNN takes longer to reorder so large a weight."""

    def forward(self, features: Tensor) -> Tensor:
        return (
            self.multiply_patches(features) if torch.is_autocast_enabled("cpu") else super().forward(features)
        )

    def multiply_patches(self, features: Tensor) -> Tensor:
        """Return the convolution as one matrix product. `unfold` would have a slower backward."""
        kernel_size = self.kernel_size[0]
        padded = functional.pad(features.permute(0, 2, 3, 1), [0, 0] + [int(self.padding[0])] * 4)
        indices = torch.arange(padded.shape[1] * padded.shape[2]).view(padded.shape[1:3])
        indices = indices.unfold(0, kernel_size, self.stride[0]).unfold(1, kernel_size, self.stride[0])
        patches = padded.flatten(1, 2).index_select(1, indices.flatten())
        patches = patches.view(len(features), *indices.shape[:2], -1)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(patches, weight, self.bias).permute(0, 3, 1, 2)


def _pad_by_reflection(features: Tensor, padding: int) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # CPU autocast would convert to float32 and back.
        return functional.pad(features, [padding] * 4, "reflect")
