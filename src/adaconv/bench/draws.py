"""The random choices that the sweeps of several operators share."""

import math
from random import Random

_GROUP_WIDTHS = (1, 3, 8, 16, 20)


def log_uniform(random: Random, low: int, high: int) -> int:
    """An int in `[low, high]`, with every doubling equally likely."""
    return min(int(math.exp(random.uniform(math.log(low), math.log(high + 1)))), high)


def window(random: Random, odd: bool = False) -> tuple[int, int, int]:
    """A kernel size, a stride and a dilation."""
    kernels = (1, 3, 3, 3, 5, 7, 7, 9, 11) + (() if odd else (2, 4))
    return random.choice(kernels), random.choice((1, 1, 1, 2, 2, 3)), random.choice((1, 1, 2, 3))


def grouping(random: Random, channels: int) -> tuple[int, int]:
    """A count and a width of groups that make about `channels` channels."""
    width = random.choice(_GROUP_WIDTHS)
    return max(channels // width, 1), width


def weight_shape(random: Random, channels: int) -> tuple[int, int]:
    """The output channels and groups of a dense, a grouped or a depthwise weight."""
    groups = random.choice((1, 1, 1, math.gcd(channels, random.choice((4, 24))), channels))
    per_group = channels // groups * random.choice((0.5, 1, 1, 2))
    return groups * min(math.ceil(per_group), 2048), groups
