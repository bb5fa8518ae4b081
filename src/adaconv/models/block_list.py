"""What the ENet and ERFNet families share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from adaconv.nn import BoxResidualBlock
from adaconv.runtime import checks
from adaconv.runtime.checks import Size

_STRIDES = {16: 2, 64: 4, 128: 8}


class BlockList(nn.ModuleList):
    """Runs its blocks on the images, padded to sides that halve three times."""

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padded = F.pad(images, (0, (width + 7) // 8 * 8 - width, 0, (height + 7) // 8 * 8 - height))
        return self.run_blocks(padded)[..., :height, :width]

    def run_blocks(self, maps: Tensor) -> Tensor:
        for block in self:
            maps = block(maps)
        return maps


def box_block(input_size: Size, channels: int, **options: Any) -> BoxResidualBlock:
    """Return a block for the maps that have this many channels."""
    height, width = checks.pair("input_size", input_size)
    stride = _STRIDES[channels]
    return BoxResidualBlock(channels, max(height // stride, 1), max(width // stride, 1), **options)
