"""Layers that between them reach every kernel, and every branch of the tiling rules."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests import calls

DTYPES = ("float32", "bfloat16", "float16", "float64")
# Both half types tile alike, and float64 is only for checks.
COMMON = ("float32", "bfloat16")


class Layer(NamedTuple):
    build: Callable
    arguments: dict
    dtypes: tuple = DTYPES
    layout: str = "contiguous"
    deterministic: bool = False
    tf32: bool = True

    def call(self, dtype, **sizes):
        """Parameters stay in float32, as under autocast."""
        dtype = getattr(torch, dtype)
        call = self.build(**self.arguments, **sizes).to(
            dtype=torch.promote_types(dtype, torch.float32)
        )
        maps = {"input", "kernel", "offset", "mask"} & call.present.keys()
        return call.having(**{name: self._lay_out(call.tensors[name].to(dtype)) for name in maps})

    def _lay_out(self, tensor):
        return calls.lay_out(tensor, self.layout)


_REDNET = {"groups": 4, "width": 16, "kernel": (7, 7), "padding": 3}
_RESNET = {"channels": 256, "outputs": 256, "offset_groups": 1}
_CENTERNET = {"channels": 64, "outputs": 64, "offset_groups": 1, "mask": False, "bias": False}
_VIDEO = {"channels": 128, "outputs": 64, "offset_groups": 16}
_DEPTHWISE = {"channels": 6, "outputs": 6, "groups": 6}
_INTERNIMAGE = {"groups": 4, "width": 16}
_HEAD = {"channels": 256, "bins": (7, 7)}
_RFCN = {"classes": 1, "width": 21, "group_size": 7, "bins": 7, "parts": 7, "samples": 4}

LAYERS = {
    "involution": Layer(calls.involution, _REDNET),
    "involution channels-last": Layer(calls.involution, _REDNET, layout="channels_last"),
    "involution stride 2": Layer(calls.involution, _REDNET | {"stride": 2}, COMMON),
    "involution narrow": Layer(calls.involution, {"width": 3}, COMMON, "channels_last"),
    "box": Layer(calls.box, {"channels": 16, "filters": 4}),
    "box stride 2": Layer(calls.box, {"stride": 2}, ("float32",), "channels_last"),
    "conv": Layer(calls.deform_conv, _RESNET),
    "conv channels-last": Layer(calls.deform_conv, _CENTERNET, COMMON, "channels_last"),
    "conv offset groups": Layer(calls.deform_conv, _VIDEO, COMMON),
    "conv depthwise": Layer(calls.deform_conv, _DEPTHWISE, COMMON),
    "conv without TF32": Layer(calls.deform_conv, _RESNET, ("float32",), tf32=False),
    "conv deterministic": Layer(calls.deform_conv, _CENTERNET, COMMON, deterministic=True),
    "aggregate": Layer(calls.deform_aggregate, _INTERNIMAGE),
    "aggregate narrow": Layer(calls.deform_aggregate, {"groups": 3, "width": 3}, COMMON),
    "aggregate deterministic": Layer(calls.deform_aggregate, _INTERNIMAGE, deterministic=True),
    "roi": Layer(calls.roi_pool, _HEAD),
    "roi deterministic": Layer(calls.roi_pool, _HEAD | {"samples": 2}, COMMON, deterministic=True),
    "roi position-sensitive": Layer(calls.psroi_pool, _RFCN),
    "roi classes": Layer(calls.psroi_pool, {"classes": 3, "bins": 3}, COMMON),
}
