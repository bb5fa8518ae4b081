"""The inference copy of a model."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from adaconv.conversion import surgery
from adaconv.conversion.dataflow import exclusive_pairs
from adaconv.conversion.frozen import FrozenBoxConv2d, ScaleShift
from adaconv.conversion.padding import PLAIN_CONVOLUTIONS
from adaconv.nn import BoxConv2d, ShapeConv2d
from adaconv.runtime.backend import backend
from adaconv.runtime.tensors import compute_dtype

_TRANSPOSED = "torch.ConvTranspose2d"
_LINEAR_IN_WEIGHT = (
    *PLAIN_CONVOLUTIONS,
    _TRANSPOSED,
    "adaconv.DeformConv2d",
    "adaconv._DeformConvPack",
    "torchvision.DeformConv2d",
)
_WITHOUT_CHANNEL_WEIGHTS = ("adaconv.Involution2d", "adaconv.FrozenBoxConv2d")
_NORMS = ("torch._BatchNorm", "torch.SyncBatchNorm", "torchvision.FrozenBatchNorm2d")
_NORMS_WITH_ACTIVATION = (
    "timm.BatchNormAct2d",
    "timm.SyncBatchNormAct",
    "timm.FrozenBatchNormAct2d",
)


def fuse(model: nn.Module) -> nn.Module:
    """Return a frozen copy of `model` that gives its evaluation-mode output with less work.

    Each `ShapeConv2d` becomes an `nn.Conv2d`, and boxes are clipped once. A batch norm that alone
    reads a plain, transposed or deformable convolution is folded into it; after an involution or
    a box convolution it becomes a scale and shift of that layer's output.
    """
    fused = _copy(model).eval()
    # The reference spares compiling a kernel that would run once.
    with torch.no_grad(), backend("reference"):
        fused = surgery.replace(fused, dict(_precomputed(fused)))
        fused = surgery.replace(fused, dict(_folded_norms(fused)))
    return fused.eval().requires_grad_(False)


def _copy(model: nn.Module, share_parameters: bool = False) -> nn.Module:
    known: dict[int, Any] = {id(p): p for p in model.parameters()} if share_parameters else {}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning and stored activations leave tensors that `deepcopy` refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                known[id(value)] = value.detach().clone()
    return deepcopy(model, known)


def _precomputed(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    for module in model.modules():
        code = surgery.computes_as(module)
        parametrised = code == "torch.Conv2d" and parametrize.is_parametrized(module)
        if isinstance(module, BoxConv2d) and code == "adaconv.BoxConv2d":
            yield module, surgery.take_over(FrozenBoxConv2d(module), module)
        # Pruning keeps the weight in a plain attribute, which its hook rewrites on each call.
        elif (parametrised or code == "adaconv.ShapeConv2d") and "weight" not in vars(module):
            yield module, surgery.take_over(_plain(module), module)


def _plain(conv: Any) -> nn.Module:
    plain = nn.Conv2d(**surgery.conv_arguments(conv), device="meta")
    weight = conv.effective_weight() if isinstance(conv, ShapeConv2d) else conv.weight
    plain.weight = nn.Parameter(weight.detach())
    plain.bias = None if conv.bias is None else nn.Parameter(conv.bias.detach())
    return plain


def _folded_norms(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Fold the batch norms that can be, and yield each with what remains of it."""
    for names in exclusive_pairs(_copy(model, share_parameters=True)):
        layer, norm = map(model.get_submodule, names)
        code = surgery.computes_as(layer)
        if not _is_frozen_norm(norm):
            continue
        steps: list[Any] = []
        if code in _WITHOUT_CHANNEL_WEIGHTS:
            steps.append(ScaleShift(*_scale_and_shift(norm)))
        elif code in _LINEAR_IN_WEIGHT and {"weight", "bias"} <= layer._parameters.keys():
            _fold(layer, *_scale_and_shift(norm))
        else:
            continue
        if surgery.computes_as(norm) in _NORMS_WITH_ACTIVATION:
            steps += norm.drop, norm.act
        yield norm, nn.Sequential(*steps) if steps[1:] else steps[0] if steps else nn.Identity()


def _is_frozen_norm(module: nn.Module) -> bool:
    known = surgery.computes_as(module) in (*_NORMS, *_NORMS_WITH_ACTIVATION)
    flat = isinstance(module, (nn.BatchNorm1d, nn.BatchNorm3d))
    return known and not flat and module.running_var is not None


def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    scale = (norm.running_var.to(compute_dtype(norm.running_var)) + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -norm.running_mean * scale
    return scale, shift if norm.bias is None else shift + norm.bias


def _fold(conv: Any, scale: Tensor, shift: Tensor) -> None:
    """Give `conv` new parameters, as its old ones may be shared."""
    bias = shift if conv.bias is None else shift + conv.bias * scale
    if surgery.computes_as(conv) == _TRANSPOSED:
        # Its weight is (inputs, outputs of one group, Kh, Kw).
        scale = scale.view(conv.groups, -1).repeat_interleave(conv.in_channels // conv.groups, 0)
    else:
        scale = scale.unsqueeze(1)
    conv.weight = nn.Parameter((conv.weight * scale[..., None, None]).to(conv.weight.dtype))
    conv.bias = nn.Parameter(bias.to(conv.weight.dtype))
