"""A repeated call skips the dispatcher and its planning, and must not differ from a first one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import adaconv
from adaconv.functional import involution2d
from tests import calls


def reference(call):
    with adaconv.backend("reference"):
        return call()


@pytest.mark.parametrize("build", calls.BUILDERS)
@settings(max_examples=8)
@given(data=st.data())
def test_later_calls_read_their_own_tensors(build, data):
    layouts = {name: data.draw(st.sampled_from(calls.LAYOUTS)) for name in build().present}
    laid_out = []
    for _ in range(3):
        call = build()
        laid_out.append(
            call.having(**{k: calls.lay_out(v, layouts[k]) for k, v in call.present.items()})
        )
    outputs = [call() for call in laid_out]
    assert len({output.stride() for output in outputs}) == 1
    assert_close(outputs, [reference(call) for call in laid_out], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [calls.involution, calls.box, calls.deform_conv, calls.roi_pool])
def test_a_second_call_plans_nothing(build, monkeypatch):
    from adaconv.runtime.cpu.kernel import Kernel

    call = build(size=(6, 11))
    first = call()
    monkeypatch.setattr(Kernel, "__call__", None)
    assert torch.equal(call(), first)


def test_arguments_that_shared_memory_need_not_again():
    input, other = torch.randn(2, 1, 3, 2, 13)
    for kernel in (input, other):
        assert_close(involution2d(input, kernel.view(1, 3, 1, 1, 2, 13)), input * kernel)


def test_values_are_checked_every_time():
    call = calls.roi_pool()
    call()
    call.tensors["rois"][1, 0] = 2
    with pytest.raises(ValueError, match="batch index"):
        call()


def test_a_lazily_negated_view_is_resolved():
    call = calls.involution()
    expected = -call()
    assert_close(call.having(input=call.tensors["input"]._neg_view())(), expected)


def test_modes_and_the_profiler_see_every_call():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    call, seen = calls.box(), []
    call()
    with Watch():
        call()
    assert seen == ["adaconv.box_conv2d.default"]
    with torch.autograd.profiler.profile() as profile:
        call.results()
    names = {event.name for event in profile.function_events}
    assert {"adaconv::box_conv2d", "adaconv::box_conv2d_backward"} <= names
