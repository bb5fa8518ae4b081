"""The operators as functions."""

from adaconv.ops.box.function import box_conv2d
from adaconv.ops.deform_aggregate.function import deform_aggregate2d
from adaconv.ops.deform_conv.function import deform_conv2d
from adaconv.ops.involution.function import involution2d
from adaconv.ops.roi.function import deform_psroi_pool, deform_roi_pool
from adaconv.ops.shape.function import shape_conv2d

__all__ = [
    "box_conv2d",
    "deform_aggregate2d",
    "deform_conv2d",
    "deform_psroi_pool",
    "deform_roi_pool",
    "involution2d",
    "shape_conv2d",
]
