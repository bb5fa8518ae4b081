"""The `grid_sample` step that the rivals of both deformable operators share."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from adaconv.bench.case import Formula, Setting, WindowCase


def sampler(case: WindowCase, setting: Setting, column_major: bool) -> Formula:
    """Return a function of maps `(M, D, H, W)` and `(dx, dy)` shifts `(M, K, Ho * Wo, 2)`.

    It gives the samples, `(M, D, K, Ho * Wo)`. The regular grid is computed once, here.
    """
    taps = torch.arange(case.kernel) * case.dilation - case.padding
    rows, columns = (torch.arange(size) * case.stride for size in case.output_size)
    within = torch.cartesian_prod(taps, taps)
    within = within if column_major else within.flip(1)
    pixels = within.unsqueeze(1) + torch.cartesian_prod(rows, columns).flip(1)
    scale = 2 / torch.tensor([case.width, case.height], dtype=torch.float64)
    regular, scale = setting.parameter((pixels + 0.5) * scale - 1), setting.parameter(scale)

    def sample(maps: Tensor, shifts: Tensor) -> Tensor:
        grid = regular + shifts * scale
        return grid_sample(maps.to(grid.dtype), grid, align_corners=False)

    return sample
