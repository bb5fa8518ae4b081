"""Layers that only fused models hold."""

import torch
from torch import Tensor, nn

from adaconv.nn import BoxConv2d
from adaconv.nn.base import FullPrecisionLayer
from adaconv.ops.box.function import box_conv2d
from adaconv.runtime.eager import is_plain_eager
from adaconv.runtime.tensors import is_channels_last


class FrozenBoxConv2d(FullPrecisionLayer):
    """A `BoxConv2d` whose boxes have been scaled and clipped once and for all."""

    settings = ("stride", "normalize", "exact")
    boxes: Tensor

    def __init__(self, layer: BoxConv2d) -> None:
        super().__init__()
        self.stride = layer.stride_h, layer.stride_w
        self.normalize, self.exact = layer.normalize, layer.exact
        self.register_buffer("boxes", layer.boxes().detach())

    def forward(self, input: Tensor) -> Tensor:
        return box_conv2d(input, self.boxes, self.stride, self.normalize, self.exact)


class ScaleShift(nn.Module):
    """A batch norm after a layer with no weight per channel. It may overwrite its input."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        # On a CPU a new tensor costs more than a second pass; on a GPU it costs less.
        if input.is_cpu and input.dtype == self.scale.dtype:
            # PyTorch vectorises `addcmul` only along channels, and `out` has no derivative.
            if is_plain_eager([input]) and is_channels_last(input) and not input.requires_grad:
                return torch.addcmul(self.shift, input, self.scale, out=input)
            return input.mul_(self.scale).add_(self.shift)
        return self.shift.addcmul(input, self.scale).to(input.dtype)
