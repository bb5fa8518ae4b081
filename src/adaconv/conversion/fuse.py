"""The inference copy of a model."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from adaconv.conversion import surgery
from adaconv.conversion.dataflow import exclusive_pairs
from adaconv.conversion.padding import PLAIN_CONVOLUTIONS
from adaconv.nn import ShapeConv2d
from adaconv.runtime.tensors import compute_dtype

_TRANSPOSED = "torch.ConvTranspose2d"
_LINEAR_IN_WEIGHT = (
    *PLAIN_CONVOLUTIONS,
    _TRANSPOSED,
    "adaconv.DeformConv2d",
    "adaconv._DeformConvPack",
    "torchvision.DeformConv2d",
)
_NORMS = ("torch._BatchNorm", "torch.SyncBatchNorm", "torchvision.FrozenBatchNorm2d")
_NORMS_WITH_ACTIVATION = (
    "timm.BatchNormAct2d",
    "timm.SyncBatchNormAct",
    "timm.FrozenBatchNormAct2d",
)


def fuse(model: nn.Module) -> nn.Module:
    """Return a frozen copy of `model` that gives its evaluation-mode output with less work.

    Each `ShapeConv2d` becomes an `nn.Conv2d`. A batch norm is folded into the plain, transposed
    or deformable convolution before it, if nothing else reads that convolution's output.
    """
    fused = _copy(model).eval()
    with torch.no_grad():
        convs = [module for module in fused.modules() if _has_computed_weight(module)]
        fused = surgery.replace(fused, {conv: _plain(conv) for conv in convs})
        scratch = _copy(fused, share_parameters=True)
        replacements = {}
        for names in exclusive_pairs(scratch):
            conv, norm = map(fused.get_submodule, names)
            if _can_fold(conv, norm):
                _fold(conv, norm)
                replacements[norm] = _remainder(norm)
    return surgery.replace(fused, replacements).eval().requires_grad_(False)


def _copy(model: nn.Module, share_parameters: bool = False) -> nn.Module:
    known: dict[int, Any] = {id(p): p for p in model.parameters()} if share_parameters else {}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning and stored activations leave tensors that `deepcopy` refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                known[id(value)] = value.detach().clone()
    return deepcopy(model, known)


def _has_computed_weight(module: nn.Module) -> bool:
    code = surgery.computes_as(module)
    # Pruning keeps the weight in a plain attribute, which its hook rewrites on each call.
    if "weight" in vars(module):
        return False
    parametrised = code == "torch.Conv2d" and parametrize.is_parametrized(module)
    return parametrised or code == "adaconv.ShapeConv2d"


def _plain(conv: Any) -> nn.Module:
    plain = nn.Conv2d(**surgery.conv_arguments(conv), device="meta")
    weight = conv.effective_weight() if isinstance(conv, ShapeConv2d) else conv.weight
    plain.weight = nn.Parameter(weight.detach())
    plain.bias = None if conv.bias is None else nn.Parameter(conv.bias.detach())
    return surgery.take_over(plain, conv)


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    return (
        surgery.computes_as(conv) in _LINEAR_IN_WEIGHT
        and conv._parameters.get("weight") is not None
        and "bias" in conv._parameters
        and surgery.computes_as(norm) in (*_NORMS, *_NORMS_WITH_ACTIVATION)
        and not isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm3d))
        and norm.running_var is not None
    )


def _fold(conv: Any, norm: Any) -> None:
    """Give `conv` new parameters, as its old ones may be shared."""
    dtype = compute_dtype(conv.weight)
    scale = (norm.running_var.to(dtype) + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = -norm.running_mean.to(dtype)
    bias = (bias if conv.bias is None else bias + conv.bias) * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    if surgery.computes_as(conv) == _TRANSPOSED:
        # Its weight is (inputs, outputs of one group, Kh, Kw).
        scale = scale.view(conv.groups, -1).repeat_interleave(conv.in_channels // conv.groups, 0)
    else:
        scale = scale.unsqueeze(1)
    conv.weight = nn.Parameter((conv.weight * scale[..., None, None]).to(conv.weight.dtype))
    conv.bias = nn.Parameter(bias.to(conv.weight.dtype))


def _remainder(norm: Any) -> nn.Module:
    if surgery.computes_as(norm) in _NORMS_WITH_ACTIVATION:
        return nn.Sequential(norm.drop, norm.act)
    return nn.Identity()
