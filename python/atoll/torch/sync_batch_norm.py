"""Batch normalization over the batches of all peers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from atoll.group import Group, connect
from atoll.torch.functional import allgather

M = TypeVar("M", bound=torch.nn.Module)


class SyncBatchNorm(_BatchNorm):
    """Takes the arguments of `torch.nn.BatchNorm1d`, and inputs with any number of axes after the
    channels. In training, every peer must run it and its backward pass. Batches may differ in size.
    """

    def __init__(self, *arguments: Any, group: Group | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # A function is not copied with its module, and a group cannot be.
        self._group: Callable[[], Group] = connect if group is None else lambda: group

    @classmethod
    def convert(cls, module: M, group: Group | None = None) -> "M | SyncBatchNorm":
        """Replaces the batch norms in a module, and keeps their parameters and buffers."""
        if not isinstance(module, _BatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert(child, group))
            return module
        settings = module.eps, module.momentum, module.affine, module.track_running_stats
        synced = cls(module.num_features, *settings, group=group).train(module.training)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(synced, name, getattr(module, name))
        return synced

    def _check_input_dim(self, x: Tensor) -> None:
        if x.dim() < 2 or x.shape[1] != self.num_features:
            raise ValueError(
                f"the input needs {self.num_features} channels on axis 1, and has the shape "
                f"{tuple(x.shape)}"
            )

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or (group := self._group()).size == 1:
            return super().forward(x)
        self._check_input_dim(x)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance, count = _moments(wide, group)
        if count < 2:
            raise ValueError("all batches together need more than one value for each channel")
        self._track(mean.detach(), variance.detach() * count / (count - 1))

        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        along = [-1] + [1] * (x.dim() - 2)
        y = (wide - mean.view(along)) * scale.view(along)
        return (y if self.bias is None else y + self.bias.view(along)).to(x.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        means, variances, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.track_running_stats or means is None or variances is None or batches is None:
            return
        batches += 1
        share = 1 / int(batches) if self.momentum is None else self.momentum
        means.lerp_(mean.to(means.dtype), share)
        variances.lerp_(variance.to(variances.dtype), share)


def _moments(x: Tensor, group: Group) -> tuple[Tensor, Tensor, float]:
    """Peers exchange centered moments, since sums of squares lose a small variance."""
    axes = [0, *range(2, x.dim())]
    if own := x.numel() // x.shape[1]:
        variance, mean = torch.var_mean(x, axes, correction=0)
    else:
        variance = mean = x.sum(axes)
    moments = torch.stack([torch.full_like(mean, own), mean, variance])
    counts, means, variances = allgather(moments[None], group=group).unbind(1)
    count = counts[:, 0].sum().item()
    shares = counts.detach() / max(count, 1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), count
