"""Autocast, half types and mixed dtypes."""

import copy

import pytest
import torch
from torch.testing import assert_close

import adaconv
from tests import calls
from tests.integration.subjects import step

half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_as_accurate_as_the_reference(run, exact, dtype):
    """Offsets that a layer rounds to a half type move a few samples, so errors are averaged."""
    with adaconv.backend("reference"):
        plain = run()
    for name, found in run().items():
        assert found.dtype == plain[name].dtype, name
        rounding = 2 * torch.finfo(dtype).eps * exact[name].abs().mean()
        allowed = 4 * (plain[name] - exact[name]).abs().mean() + rounding
        assert (found - exact[name]).abs().mean() <= allowed, name


@half_types
def test_autocast_with_the_backward_pass_outside(subject, dtype):
    model, tensors = subject.model(), subject.tensors()
    forward, exact = torch.autocast(subject.device, dtype)(model.forward), step(model, tensors)
    assert_as_accurate_as_the_reference(lambda: step(model, tensors, forward), exact, dtype)


@half_types
def test_half_models(subject, dtype):
    model, tensors = subject.model(dtype), subject.tensors(dtype=dtype)
    exact = step(copy.deepcopy(model).float(), {k: v.float() for k, v in tensors.items()})
    assert model(tensors).dtype == dtype
    assert_as_accurate_as_the_reference(lambda: step(model, tensors), exact, dtype)


@pytest.mark.parametrize("build", calls.BUILDERS)
def test_autocast_lowers_only_the_convolutions_and_never_float64(device, build):
    call = build().to(device)
    convolves = build in (calls.involution, calls.deform_conv)
    with torch.autocast(device, torch.bfloat16):
        assert call().dtype == (torch.bfloat16 if convolves else torch.float32)
        wide = call.to(dtype=torch.float64).results()
    assert_close(wide, call.to(dtype=torch.float64).results())


@pytest.mark.parametrize("build", calls.BUILDERS)
def test_a_backward_pass_inside_autocast_is_the_same(device, build):
    call = build().to(device)
    autocast = torch.autocast(device, torch.bfloat16)
    outside = call.results(function=autocast(getattr(adaconv.functional, call.function)))
    assert_close(autocast(call.results)(), outside)


def test_autocast_keeps_coordinates_in_float32(device):
    # bfloat16 would round this offset to 600.
    input = torch.tensor([0.0, 1.0], device=device).repeat(1, 1, 1, 320)
    offset = input.new_tensor([0, 600.25]).view(1, 2, 1, 1).expand(-1, -1, 1, 640)
    with torch.autocast(device, torch.bfloat16):
        output = adaconv.functional.deform_conv2d(input, offset, input.new_ones(1, 1, 1, 1))
    assert output.flatten()[:2].tolist() == [0.25, 0.75]


@pytest.mark.parametrize("build", calls.BUILDERS)
def test_each_operand_may_have_its_own_dtype(device, build):
    single = build().to(device)
    half = single.to(dtype=torch.bfloat16)
    for name in single.differentiable:
        calls.assert_matches_reference(single.having(**{name: half.tensors[name]}))
        calls.assert_matches_reference(half.having(**{name: single.tensors[name]}))
