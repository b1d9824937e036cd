import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from faceage.models import optimized_layers
from faceage.models.optimized_layers import MIN_WIDE_CHANNELS, CpuWideConv, CudaInstanceNorm, optimize_layers
from faceage.training.cpu_tuning import update_in_memory_order


def assert_tensors_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).norm() < 2e-5 * expected_tensor.norm()


def compute_output_and_gradients(layer, images, forward=None):
    inputs = images.clone().requires_grad_()
    output = (forward or layer)(inputs) + 1
    return output, *torch.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()])


@pytest.mark.parametrize("shape", [(8, 12), (7, 9)])
@pytest.mark.parametrize(
    ("stock", "class_name"),
    [
        (nn.InstanceNorm2d(6, affine=True), "CpuInstanceNorm"),
        (nn.InstanceNorm2d(6, eps=0.1), "CpuInstanceNorm"),
        (nn.Conv2d(6, 4, 9, padding=4), "PixelShuffleConv"),
        (nn.Conv2d(6, 3, 7, padding=3, padding_mode="reflect"), "PixelShuffleConv"),
        (nn.Conv2d(6, 8, 3, padding=1, padding_mode="reflect"), "CpuReflectionConv"),
        (nn.Conv2d(6, 3, 3, padding=1, groups=3), "Conv2d"),
        (nn.Conv2d(6, 3, 3, padding="same"), "Conv2d"),
        (nn.Conv2d(6, 1, 4, 1, 1), "Conv2d"),
    ],
    ids=str,
)
def test_optimized_layer_matches_stock_values_gradients_and_keys(stock, class_name, shape):
    torch.manual_seed(0)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.2)
    optimized = optimize_layers(copy.deepcopy(stock), "cpu")
    images = torch.randn(2, 6, *shape)
    assert type(optimized).__name__ == class_name
    assert optimized.state_dict().keys() == stock.state_dict().keys()
    assert_tensors_close(*(compute_output_and_gradients(layer, images) for layer in (optimized, stock)))


@pytest.mark.parametrize(("stride", "has_bias"), [(1, True), (2, False)])
def test_wide_reflection_conv_matches_stock_with_its_channels_first_gradient(stride, has_bias):
    torch.manual_seed(0)
    stock = nn.Conv2d(128, 8, 3, stride, 1, bias=has_bias, padding_mode="reflect")
    optimized = optimize_layers(copy.deepcopy(stock), "cpu")
    images = torch.randn(2, 128, 7, 10)
    assert "ChannelsFirstWeightGradient" in optimized(images).grad_fn.name()
    assert_tensors_close(*(compute_output_and_gradients(layer, images) for layer in (optimized, stock)))


@pytest.mark.parametrize("is_compiling", [False, True])
def test_cuda_instance_norm_matches_stock(is_compiling, monkeypatch):
    monkeypatch.setattr(optimized_layers.torch.compiler, "is_compiling", lambda: is_compiling)
    torch.manual_seed(0)
    layers = CudaInstanceNorm(5, affine=True), nn.InstanceNorm2d(5, affine=True)
    weights = {"weight": torch.randn(5), "bias": torch.randn(5)}
    for layer in layers:
        layer.load_state_dict(weights)
    images = torch.randn(3, 5, 7, 6)
    assert_tensors_close(*(compute_output_and_gradients(layer, images) for layer in layers))


@given(st.integers(4, 9), st.integers(4, 9), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2))
def test_patch_product_equals_convolution(height, width, kernel_size, stride, padding):
    torch.manual_seed(0)
    layer = CpuWideConv(3, 5, kernel_size, stride, padding)
    images = torch.randn(2, 3, height, width)
    actual = compute_output_and_gradients(layer, images, layer.multiply_patches)
    assert_tensors_close(actual, compute_output_and_gradients(layer, images))


def test_wide_convolution_in_bf16_is_as_accurate_as_stock():
    torch.manual_seed(0)
    layer = optimize_layers(nn.Conv2d(16, MIN_WIDE_CHANNELS, 4, 2, 1), "cpu")
    images = torch.randn(2, 16, 8, 8)
    exact = compute_output_and_gradients(layer, images)
    autocast = torch.autocast("cpu", torch.bfloat16)
    optimized = compute_output_and_gradients(layer, images, autocast(layer.forward))
    stock = compute_output_and_gradients(
        layer, images, autocast(lambda inputs: nn.Conv2d.forward(layer, inputs))
    )
    assert not torch.equal(optimized[1], stock[1])
    for optimized_tensor, stock_tensor, expected in zip(optimized, stock, exact, strict=True):
        assert (optimized_tensor - expected).norm() < 1.5 * (stock_tensor - expected).norm()


def test_update_in_memory_order_changes_neither_weights_nor_optimizer_state():
    def train_layer(configure_optimizer):
        torch.manual_seed(0)
        layer = nn.Conv2d(48, 64, 4).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(layer.parameters(), fused=True)
        configure_optimizer(optimizer)
        for _ in range(3):
            layer(torch.randn(2, 48, 6, 6)).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return layer.state_dict(), optimizer.state_dict()["state"]

    expected = train_layer(lambda optimizer: None)
    torch.testing.assert_close(
        train_layer(update_in_memory_order), expected, rtol=0, atol=0, check_stride=True
    )
