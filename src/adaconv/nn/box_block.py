"""The residual block of the box networks."""

import torch
from torch import Tensor, nn

from adaconv.nn.box import BoxConv2d
from adaconv.runtime import checks


class BoxResidualBlock(nn.Module):
    """`ReLU(x + branch(x))`: narrow with a 1x1 convolution, then widen again with boxes.

    The block keeps its input's shape, and loads the original's keys. It starts near the identity,
    with boxes of many sizes and most of them small, which learns sooner than the original's start.

    Args:
        channels: input and output channels, a multiple of `num_filters`.
        max_input_h: the height of the maps that the block expects, as for `BoxConv2d`.
        max_input_w: their width.
        num_filters: boxes for each of the `channels // num_filters` inner channels.
        reparametrization_factor: as for `BoxConv2d`.
        dropout: the probability of dropping a channel of the branch.
        inner_relu: whether a ReLU precedes the boxes: true in BoxENet, false in BoxERFNet.
    """

    def __init__(
        self,
        channels: int,
        max_input_h: int,
        max_input_w: int,
        num_filters: int = 4,
        *,
        reparametrization_factor: float = 0.86,
        dropout: float = 0.0,
        inner_relu: bool = True,
    ) -> None:
        super().__init__()
        planes, remainder = divmod(
            checks.integer("channels", channels), checks.integer("num_filters", num_filters)
        )
        if remainder:
            raise ValueError(
                f"channels must be a multiple of num_filters, {num_filters}; got {channels}"
            )
        boxes = BoxConv2d(planes, num_filters, max_input_h, max_input_w, reparametrization_factor)
        norm = nn.BatchNorm2d(channels)
        with torch.no_grad():
            shrink = 16 ** -torch.rand_like(boxes.x_min)
            for edge in boxes.parameters():
                edge.mul_(shrink)
            norm.weight.fill_(0.1)
        self.main_branch = nn.Sequential(
            nn.Conv2d(channels, planes, 1, bias=False),
            nn.BatchNorm2d(planes),
            *([nn.ReLU(inplace=True)] if inner_relu else []),
            boxes,
            norm,
            nn.Dropout2d(dropout, inplace=True),
        )

    def forward(self, input: Tensor) -> Tensor:
        return self.main_branch(input).add_(input).relu_()
