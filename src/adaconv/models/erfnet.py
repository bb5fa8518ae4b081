"""ERFNet and BoxERFNet, as flat lists of blocks with the original's keys."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adaconv.models.block_list import BlockList, box_block
from adaconv.runtime.checks import Size

_double = partial(nn.ConvTranspose2d, kernel_size=3, stride=2, padding=1, output_padding=1)


class Down(nn.Module):
    def __init__(self, in_channels: int, channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels - in_channels, 3, 2, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(channels)
        self.dropout = nn.Dropout2d(dropout, inplace=True)

    def forward(self, maps: Tensor) -> Tensor:
        both = torch.cat([F.max_pool2d(maps, 2), self.conv(maps)], dim=1)
        return self.dropout(self.bn(both)).relu_()


class Factorized(nn.Module):
    """Two 3x3 convolutions, the second dilated, each split into a 3x1 and a 1x3."""

    def __init__(self, channels: int, dropout: float = 0.0, dilation: int = 1) -> None:
        super().__init__()
        conv = partial(nn.Conv2d, channels, channels, bias=False)

        def split(rate: int) -> list[nn.Module]:
            return [
                conv((3, 1), padding=(rate, 0), dilation=(rate, 1)),
                nn.ReLU(inplace=True),
                conv((1, 3), padding=(0, rate), dilation=(1, rate)),
                nn.BatchNorm2d(channels),
            ]

        self.main_branch = nn.Sequential(
            *split(1), nn.ReLU(inplace=True), *split(dilation), nn.Dropout2d(dropout, inplace=True)
        )

    def forward(self, maps: Tensor) -> Tensor:
        return self.main_branch(maps).add_(maps).relu_()


def _up(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(
        _double(in_channels, channels, bias=False), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
    )


def erfnet(
    name: str,
    num_classes: int = 20,
    in_chans: int = 3,
    plain: bool = False,
    input_size: Size = (512, 1024),
) -> BlockList:
    """BoxERFNet's plain twin is ERFNet, which is five blocks deeper."""
    if in_chans > 15:
        raise ValueError(f"in_chans must be at most 15 for {name}; got {in_chans}")
    box = partial(box_block, input_size, reparametrization_factor=1.5625, inner_relu=False)
    stages: list[list[nn.Module]]
    if name == "box_erfnet" and not plain:
        stages = [[Factorized(64, 0.03), box(64, dropout=0.03)], []]
        for dilation in (2, 4) * 2:
            stages[1] += [Factorized(128, 0.3, dilation), box(128, dropout=0.3)]
        stages += [[Factorized(64)], [Factorized(16)]]
    else:
        stages = [
            [Factorized(64, 0.03) for _ in range(5)],
            [Factorized(128, 0.3, dilation) for dilation in (2, 4, 8, 16) * 2],
            [Factorized(64), Factorized(64)],
            [Factorized(16), Factorized(16)],
        ]
    return BlockList(
        [
            Down(in_chans, 16),
            *(Down(16, 64, 0.03), *stages[0]),
            *(Down(64, 128, 0.3), *stages[1]),
            *(_up(128, 64), *stages[2]),
            *(_up(64, 16), *stages[3]),
            _double(16, num_classes),
        ]
    )
