"""The operators as layers."""

from adaconv.nn.box import BoxConv2d
from adaconv.nn.box_block import BoxResidualBlock
from adaconv.nn.dcn import DCNv3, DCNv4
from adaconv.nn.deform_conv import DeformConv2d, DeformConv2dPack, ModulatedDeformConv2dPack
from adaconv.nn.involution import Involution2d
from adaconv.nn.roi import (
    DeformPSRoIPool,
    DeformPSRoIPoolPack,
    DeformRoIPool,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
)
from adaconv.nn.shape import ShapeConv2d

__all__ = [
    "BoxConv2d",
    "BoxResidualBlock",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dPack",
    "DeformPSRoIPool",
    "DeformPSRoIPoolPack",
    "DeformRoIPool",
    "DeformRoIPoolPack",
    "Involution2d",
    "ModulatedDeformConv2dPack",
    "ModulatedDeformRoIPoolPack",
    "ShapeConv2d",
]
