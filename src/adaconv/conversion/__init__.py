"""Tools that bring the layers into existing models, and take them out again for inference."""

from adaconv.conversion.convert import convert
from adaconv.conversion.fuse import fuse
from adaconv.conversion.learning_rates import parameter_groups
from adaconv.conversion.patch import patch_torchvision
from adaconv.conversion.stem import widen_stem

__all__ = ["convert", "fuse", "parameter_groups", "patch_torchvision", "widen_stem"]
