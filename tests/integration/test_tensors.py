"""Whatever tensors PyTorch code passes around, and what it does to modules."""

import copy
import pickle
from itertools import combinations

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import adaconv
from tests import calls
from tests.integration.subjects import SUBJECTS, step


def test_every_public_name_is_a_subject():
    names = {*adaconv.functional.__all__, *adaconv.nn.__all__}
    assert {subject.name.partition("-")[0] for subject in SUBJECTS} == names


def test_every_tensor_and_parameter_gets_the_reference_gradient(subject):
    model, tensors = subject.model(), subject.tensors()
    results = step(model, tensors)
    assert all(result.any() for result in results.values())
    with adaconv.backend("reference"):
        assert_close(results, step(model, tensors), rtol=1e-5, atol=1e-4)


def test_empty_batch(subject):
    model, tensors = subject.model(), subject.tensors(batch=0)
    results = step(model, tensors)
    assert results["output"].shape == (0, *model(subject.tensors()).shape[1:])
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("layout", calls.LAYOUTS[1:])
def test_strided_tensors(subject, layout):
    model = subject.model()
    strided = {name: calls.lay_out(each, layout) for name, each in subject.tensors().items()}
    dense = {name: each.contiguous() for name, each in strided.items()}
    assert_close(step(model, strided), step(model, dense), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("build", [calls.involution, calls.box, calls.deform_conv])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_the_layout_of_the_input(device, build, layout):
    call = build().to(device)
    call = call.having(input=call.tensors["input"].contiguous(memory_format=layout))
    assert call().is_contiguous(memory_format=layout)


@pytest.mark.parametrize("build", calls.BUILDERS)
def test_any_subset_of_gradients(device, build):
    call = build().to(device)
    everything, names = call.results(), call.differentiable
    for count in range(1, len(names)):
        for wanted in combinations(names, count):
            expected = {name: everything[name] for name in ("output", *wanted)}
            assert_close(call.results(wanted=wanted), expected)


def test_in_place_operations_on_the_output(subject):
    model, tensors = subject.model(), subject.tensors()
    if subject.name == "BoxResidualBlock":
        pytest.skip("it ends in a ReLU, whose backward pass needs its output")
    in_place = step(model, tensors, lambda given: model(given).add_(0.1).relu_())
    assert_close(in_place, step(model, tensors, lambda given: (model(given) + 0.1).relu()))


def test_arguments_are_left_unchanged(subject):
    model, tensors = subject.model(), subject.tensors()
    before = copy.deepcopy((tensors, model.state_dict()))
    step(model, tensors)
    assert_close((tensors, model.state_dict()), before, rtol=0, atol=0)


def test_inference_mode(subject):
    model, tensors = subject.model(), subject.tensors()
    with torch.inference_mode():
        output = model({name: each.clone() for name, each in tensors.items()})
    assert_close(output, model(tensors))


def test_meta_tensors(subject):
    model, tensors = subject.model(), subject.tensors()
    expected = {name: each.to("meta") for name, each in step(model, tensors).items()}
    assert_close(step(model.to("meta"), {k: v.to("meta") for k, v in tensors.items()}), expected)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "pickle"],
)
def test_copies(subject, clone):
    model, tensors = subject.model(), subject.tensors()
    expected = step(model, tensors)
    assert_close(step(clone(model), tensors), expected)


def _flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flops_are_counted_in_both_passes(subject):
    model, tensors = subject.model(), subject.tensors()
    assert 0 < _flops(lambda: model(tensors)) < _flops(lambda: step(model, tensors))


def test_flops_equal_those_of_the_plain_convolutions():
    input, _, weight, *_ = (call := calls.deform_conv(groups=2)).tensors.values()
    assert _flops(call) == _flops(lambda: torch.conv2d(input, weight, padding=1, groups=2))
    depthwise = _flops(lambda: torch.conv2d(input, torch.ones(8, 1, 3, 3), padding=1, groups=8))
    assert _flops(calls.involution()) == depthwise
