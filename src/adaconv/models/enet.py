"""ENet, BoxENet and BoxOnlyENet, as flat lists of blocks with the original's keys."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adaconv.models.block_list import BlockList, box_block
from adaconv.runtime.checks import Size

_norm = partial(nn.BatchNorm2d, eps=1e-3)
_conv = partial(nn.Conv2d, bias=False)


class Initial(nn.Module):
    def __init__(self, in_chans: int) -> None:
        super().__init__()
        self.conv = _conv(in_chans, 16 - in_chans, 3, stride=2, padding=1)
        self.bn = _norm(16)
        self.prelu = nn.PReLU(16)

    def forward(self, images: Tensor) -> Tensor:
        return self.prelu(self.bn(torch.cat([F.max_pool2d(images, 2), self.conv(images)], dim=1)))


class Bottleneck(nn.Module):
    """Narrows fourfold around a 3x3 convolution, or around a 5x1 and a 1x5."""

    def __init__(
        self, channels: int, dropout: float, dilation: int = 1, asymmetric: bool = False
    ) -> None:
        super().__init__()
        width = channels // 4
        if asymmetric:
            middle = [
                _conv(width, width, (5, 1), padding=(2, 0)),
                nn.Conv2d(width, width, (1, 5), padding=(0, 2)),
            ]
        else:
            middle = [_conv(width, width, 3, padding=dilation, dilation=dilation)]
        self.main_branch = nn.Sequential(
            *(_conv(channels, width, 1), _norm(width), nn.PReLU(width)),
            *(*middle, _norm(width), nn.PReLU(width)),
            *(_conv(width, channels, 1), _norm(channels), nn.Dropout2d(dropout, inplace=True)),
        )
        self.output_activation = nn.PReLU(channels)

    def forward(self, maps: Tensor) -> Tensor:
        return self.output_activation(self.main_branch(maps).add_(maps))


class Down(Bottleneck):
    """Halves the maps, and also returns where its pooling found each maximum."""

    def __init__(self, in_channels: int, channels: int, dropout: float) -> None:
        super().__init__(channels, dropout)
        self.main_branch[0] = _conv(in_channels, channels // 4, 2, stride=2)
        self.new_channels = channels - in_channels

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        pooled, indices = F.max_pool2d(maps, 2, return_indices=True)
        skip = F.pad(pooled, (0, 0, 0, 0, 0, self.new_channels))
        return self.output_activation(self.main_branch(maps).add_(skip)), indices


class Up(nn.Module):
    """Doubles the maps, putting the skip's values where the matching `Down` found its maxima."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        width = channels // 4
        widen = nn.ConvTranspose2d(width, width, 3, stride=2, padding=1, output_padding=1)
        self.main_branch = nn.Sequential(
            *(_conv(in_channels, width, 1), _norm(width), nn.ReLU(inplace=True)),
            *(widen, _norm(width), nn.ReLU(inplace=True)),
            *(_conv(width, channels, 1), _norm(channels)),
        )
        self.skip_connection = nn.Sequential(_conv(in_channels, channels, 1), _norm(channels))

    def forward(self, maps: Tensor, indices: Tensor) -> Tensor:
        skip = F.max_unpool2d(self.skip_connection(maps), indices, (2, 2))
        return self.main_branch(maps).add_(skip).relu_()


class ENet(BlockList):
    def run_blocks(self, maps: Tensor) -> Tensor:
        maxima = []
        for block in self:
            if isinstance(block, Down):
                maps, indices = block(maps)
                maxima.append(indices)
            else:
                maps = block(maps, maxima.pop()) if isinstance(block, Up) else block(maps)
        return maps


def enet(
    name: str,
    num_classes: int = 20,
    in_chans: int = 3,
    plain: bool = False,
    input_size: Size = (512, 1024),
) -> ENet:
    """The plain twin of both box networks is ENet."""
    if in_chans > 15:
        raise ValueError(f"in_chans must be at most 15 for {name}; got {in_chans}")
    only_boxes = name == "box_only_enet" and not plain
    box: Callable[..., nn.Module] = partial(
        box_block, input_size, reparametrization_factor=0.51 if only_boxes else 0.86
    )
    if only_boxes:
        layout = [(64, 0.15, 4), (128, 0.4, 16), (64, 0.15, 2), (16, 0.05, 1)]
        stages = [[box(c, dropout=p) for _ in range(blocks)] for c, p, blocks in layout]
    else:
        boxes = name == "box_enet" and not plain
        stages = [[], [], [], []]
        for _ in range(2):
            second = box(64, dropout=0.15) if boxes else Bottleneck(64, 0.01)
            stages[0] += [Bottleneck(64, 0.01), second]
        for dilation in (2, 4, 8, 16) * 2:
            wide = box(128, dropout=0.25) if boxes else Bottleneck(128, 0.1, dilation)
            stages[1] += [Bottleneck(128, 0.1, asymmetric=dilation in (4, 16)), wide]
        stages[2] += [Bottleneck(64, 0.1), box(64, dropout=0.1) if boxes else Bottleneck(64, 0.1)]
        stages[3] += [box(16, num_filters=2, dropout=0.1) if boxes else Bottleneck(16, 0.1)]
    return ENet(
        [
            Initial(in_chans),
            *(Down(16, 64, 0.01), *stages[0]),
            *(Down(64, 128, 0.01 if only_boxes else 0.1), *stages[1]),
            *(Up(128, 64), *stages[2]),
            *(Up(64, 16), *stages[3]),
            nn.ConvTranspose2d(16, num_classes, 2, stride=2),
        ]
    )
