"""Batch normalization over the global batch. `nn.SyncBatchNorm` does this only on GPUs."""

import torch
from torch import Tensor, nn

from ..runtime.distributed import WorkerMean, get_world_size


def synchronize_batch_norm(model: nn.Module) -> None:
    """Make every `BatchNorm2d` of `model` use all workers' statistics, in place."""
    for layer in model.modules():
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = GlobalBatchNorm


class GlobalBatchNorm(nn.BatchNorm2d):
    """Every worker must hold the same number of samples."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        local_variance, local_mean = torch.var_mean(features.float(), (0, 2, 3), correction=0)
        moments = torch.stack([local_mean, local_variance + local_mean.square()])
        mean, second_moment = WorkerMean.apply(moments).unbind()
        variance = (second_moment - mean.square()).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None and self.momentum:
            count = get_world_size() * features[:, 0].numel()
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum)
        output = (features - mean[:, None, None]) * (variance + self.eps).rsqrt()[:, None, None]
        if self.affine:
            output = output * self.weight[:, None, None] + self.bias[:, None, None]
        return output.to(features.dtype)
