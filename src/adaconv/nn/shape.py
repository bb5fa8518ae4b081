"""The ShapeConv layer."""

import torch
from torch import Tensor, nn

from adaconv.nn.base import Device
from adaconv.ops.shape.function import recompose
from adaconv.runtime.checks import Size


class ShapeConv2d(nn.Conv2d):
    """An `nn.Conv2d` that weights each filter's mean and its variation about the mean separately.

    A new layer equals the plain convolution. Loading a state dict never folds the weights:
    `adaconv.fuse` does that, in a copy.

    Attributes:
        Base: `(1,)`, the factor on the means.
        Shape: `(in_channels, Kh * Kw, Kh * Kw)`. `Shape + D_diag` mixes the variations.
        D_diag: a buffer of identity matrices, so that weight decay pulls towards no mixing.
            All three are None for a 1x1 kernel, which is a plain convolution.
    """

    Base: nn.Parameter
    Shape: nn.Parameter
    D_diag: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)  # type: ignore[arg-type]
        taps, new = self.kernel_size[0] * self.kernel_size[1], self.weight.new_empty
        matrices, spatial = (in_channels, taps, taps), taps > 1
        self.register_parameter("Shape", nn.Parameter(new(matrices)) if spatial else None)
        self.register_parameter("Base", nn.Parameter(new(1)) if spatial else None)
        self.register_buffer("D_diag", new(matrices) if spatial else None)
        self._reset_mixing()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_mixing()

    def _reset_mixing(self) -> None:
        # nn.Conv2d's constructor resets the layer before these exist.
        if getattr(self, "Shape", None) is not None:
            nn.init.ones_(self.Base)
            nn.init.zeros_(self.Shape)
            self.D_diag.zero_().diagonal(dim1=1, dim2=2).fill_(1)

    def effective_weight(self) -> Tensor:
        """Return the kernel that the layer convolves with."""
        if self.Shape is None:
            return self.weight
        return recompose(self.weight, self.Base, self.Shape + self.D_diag, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.effective_weight(), self.bias)
