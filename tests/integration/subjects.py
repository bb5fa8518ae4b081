"""Every function and layer behind one interface: a module that takes a dict of tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from adaconv import functional, nn
from tests import calls
from tests.calls import SCALE


class Model(torch.nn.Module):
    def __init__(self, inner, options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, tensors):
        return self.inner(**tensors, **self.options)


class _Tokens(nn.DCNv4):
    def forward(self, input):
        return super().forward(input.flatten(1, 2), input.shape[1:3])


@dataclass(frozen=True)
class Subject:
    name: str
    build: Callable[[], Model]
    draw: Callable[..., dict]
    device: str = "cpu"

    def model(self, dtype=torch.float32):
        """In evaluation mode, with no parameter left at its neutral first value."""
        model = self.build().eval()
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.data += 0.03 * torch.randn_like(parameter)
        return model.to(self.device, dtype)

    def tensors(self, batch=2, size=(5, 7), dtype=torch.float32):
        return calls.Call("", self.draw(batch, size), {}).to(self.device, dtype).tensors


def step(model, tensors, forward=None):
    """The output, and the gradient of each tensor and parameter under its name."""
    leaves = {k: v.detach().requires_grad_(k != "rois") for k, v in tensors.items()}
    output = (model if forward is None else forward)(leaves)
    model.zero_grad()
    output.backward(calls.upstream(output))
    leaves |= dict(model.named_parameters())
    return {"output": output.detach()} | {k: v.grad for k, v in leaves.items() if k != "rois"}


def as_function(model, tensors):
    """A pure function of the differentiable tensors and the parameters, and their values."""
    inputs = {name: tensor for name, tensor in tensors.items() if name != "rois"}
    parameters = {name: each.detach() for name, each in model.named_parameters()}

    def function(*values):
        given = dict(zip(inputs, values, strict=False))
        state = dict(zip(parameters, values[len(inputs) :], strict=True))
        return torch.func.functional_call(model, state, (tensors | given,))

    return function, (*inputs.values(), *parameters.values())


def _function(name, build, **arguments):
    def model():
        call = build(**arguments)
        absent = {key: None for key in call.tensors if key not in call.present}
        return Model(getattr(functional, call.function), call.options | absent)

    return Subject(name, model, lambda batch, size: build(batch, size, **arguments).present)


def _layer(layer, draw=None, name=None):
    def maps(batch, size):
        return {"input": torch.randn(batch, 8, *size)}

    return Subject(name or layer.func.__name__, lambda: Model(layer(), {}), draw or maps)


def _from(build, *names, **arguments):
    return lambda batch, size: {k: build(batch, size, **arguments).tensors[k] for k in names}


def _shape_conv2d(batch, size):
    tensors = {"input": torch.randn(batch, 8, *size), "weight": torch.randn(6, 4, 3, 3) / 6}
    return tensors | {"base": torch.randn(1), "shape": torch.randn(8, 9, 9) / 3}


_rois, _nhwc = _from(calls.roi_pool, "input", "rois"), _from(calls.deform_aggregate, "input")

FUNCTIONS = [
    _function("involution2d", calls.involution),
    _function("box_conv2d", calls.box),
    _function("deform_conv2d", calls.deform_conv),
    _function("deform_aggregate2d", calls.deform_aggregate),
    _function("deform_roi_pool", calls.roi_pool),
    _function("deform_psroi_pool", calls.psroi_pool),
    Subject("shape_conv2d", lambda: Model(functional.shape_conv2d, {"groups": 2}), _shape_conv2d),
]
LAYERS = [
    _layer(partial(nn.Involution2d, 8, 3, 2, group_channels=4)),
    _layer(partial(nn.Involution2d, 8, 3, group_channels=8), name="Involution2d-wide"),
    _layer(partial(nn.BoxConv2d, 8, 2, 8, 8, 0.5, 2, 2)),
    _layer(partial(nn.BoxResidualBlock, 8, 8, 8)),
    _layer(partial(nn.ShapeConv2d, 8, 6, 3, 2, 1)),
    _layer(
        partial(nn.DeformConv2d, 8, 6, 3, padding=1, groups=2),
        _from(calls.deform_conv, "input", "offset"),
    ),
    _layer(partial(nn.DeformConv2dPack, 8, 6, 3, 2, 1, deform_groups=2)),
    _layer(partial(nn.ModulatedDeformConv2dPack, 8, 6, 3, padding=1, deform_groups=2)),
    _layer(partial(nn.DCNv3, 8, (1, 3), 2, (0, 1), group=2, center_feature_scale=True), _nhwc),
    _layer(partial(_Tokens, 8, (3, 1), 1, (1, 0), group=2, remove_center=True), _nhwc, "DCNv4"),
    _layer(partial(nn.DeformRoIPool, (2, 3), SCALE), _rois),
    _layer(partial(nn.DeformRoIPoolPack, 2, 4, 8, SCALE, 2), _rois),
    _layer(partial(nn.ModulatedDeformRoIPoolPack, 2, 4, 8, SCALE, 1), _rois),
    _layer(
        partial(nn.DeformPSRoIPool, SCALE, 2, 2, 2),
        _from(calls.psroi_pool, "input", "rois", "offset"),
    ),
    _layer(
        partial(nn.DeformPSRoIPoolPack, SCALE, 2, 2, 2, offset_classes=2, feature_channels=8),
        _from(calls.psroi_pool, "input", "rois", offset=False),
    ),
]
SUBJECTS = FUNCTIONS + LAYERS
