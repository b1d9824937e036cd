"""The frozen feature extractor that the generator and the discriminators share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

# The age estimator starts from other weights, so an adversarial pattern for this network does not transfer.
PRETRAINED = "resnet18.a1_in1k"
STAGE_CHANNELS = (64, 128, 256)
WHITENING_SHRINKAGE = 0.3  # A fraction of the mean eigenvalue. It limits the gain of noisy directions.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class BasicBlock(nn.Module):
    """ResNet's basic block, without normalization layers."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.skip = nn.Conv2d(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.conv2(self.conv1(features).relu_()).add_(self.skip(features)).relu_()


class Encoder(nn.Module):
    """ResNet-18's first three stages, with batch normalization folded in and whitened outputs."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, STAGE_CHANNELS[0], 7, stride=2, padding=3)
        self.stages = nn.ModuleList(
            nn.Sequential(BasicBlock(in_channels, channels), BasicBlock(channels, channels))
            for in_channels, channels in zip(
                (STAGE_CHANNELS[0], *STAGE_CHANNELS), STAGE_CHANNELS, strict=False
            )
        )
        self.whitening = nn.ModuleList(nn.Conv2d(channels, channels, 1) for channels in STAGE_CHANNELS)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None] * 2 - 1)
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None] * 2)

    def load_resnet_weights(self, resnet: Any) -> None:
        """Copy the weights of `resnet`, a ResNet-18 from timm or torchvision."""
        resnet.eval()
        layers: list[tuple] = [(self.stem, resnet.conv1, resnet.bn1)]
        blocks = (module for module in self.modules() if isinstance(module, BasicBlock))
        for block, source in zip(blocks, (*resnet.layer1, *resnet.layer2, *resnet.layer3), strict=True):
            layers += [(block.conv1, source.conv1, source.bn1), (block.conv2, source.conv2, source.bn2)]
            layers += [(block.skip, *source.downsample)] if source.downsample else []
        for layer, conv, norm in layers:
            layer.load_state_dict(fuse_conv_bn_eval(conv, norm).state_dict())

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Fit ZCA whitening to the features of `images`. The layers that read them then converge faster."""
        pyramids = [self.extract_features(batch) for batch in images.split(16)]
        for layer, level in zip(self.whitening, zip(*pyramids, strict=True), strict=True):
            features = torch.cat(level).transpose(0, 1).flatten(1)
            eigenvalues, eigenvectors = torch.linalg.eigh(features.cov())
            gains = 1 / (eigenvalues + WHITENING_SHRINKAGE * eigenvalues.mean())
            matrix = eigenvectors * (gains / (gains * eigenvalues).mean()).sqrt() @ eigenvectors.T
            layer.load_state_dict({"weight": matrix[..., None, None], "bias": -matrix @ features.mean(1)})

    def forward(self, images: Tensor) -> list[Tensor]:
        return [
            layer(level) for layer, level in zip(self.whitening, self.extract_features(images), strict=True)
        ]

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return unwhitened features at strides 4, 8 and 16, each pixel scaled to unit RMS."""
        features = functional.max_pool2d(self.stem((images - self.mean) / self.std), 3, 2, 1).relu_()
        pyramid = []
        for stage in self.stages:
            features = stage(features)
            pyramid.append(features * (features.square().mean(1, keepdim=True) + 1e-6).rsqrt())
        return pyramid
