"""No kernel holds a copy of its input for every tap, and memory grows with the size."""

import pytest
import torch

from adaconv.bench.timing import peak_bytes
from tests import calls
from tests.support import torch_threads

WIDE = [
    (calls.involution, {"groups": 2, "width": 16, "kernel": (7, 7), "padding": 3}),
    (calls.box, {"channels": 16}),
    (calls.deform_conv, {"channels": 32, "offset_groups": 1, "kernel": (5, 5), "padding": 2}),
    (calls.deform_aggregate, {"width": 16}),
    (calls.roi_pool, {"channels": 16, "count": 50}),
    (calls.psroi_pool, {"width": 4, "count": 50}),
]


@pytest.mark.parametrize(("build", "arguments"), WIDE)
@pytest.mark.parametrize("size", [(64, 64), (160, 256)], ids=["usual", "tenfold"])
def test_a_training_step_needs_little_beyond_its_results(backend, build, arguments, size):
    if backend.interpreted or backend.name == "reference":
        pytest.skip("needs compiled kernels")
    call = build(size=size, **arguments).to(backend.device)
    grad_output = calls.upstream(call())
    with torch_threads(2):
        results = sum(each.nbytes for each in call.results(grad_output).values())
        peak = peak_bytes(lambda: call.results(grad_output), backend.device)
    tiles = 8 * 2**20
    assert results <= peak <= results + 4 * call.tensors["input"].nbytes + tiles


@pytest.mark.parametrize("build", calls.BUILDERS)
def test_only_the_arguments_are_saved_for_backward(build):
    call, saved = build(), []
    arguments = {tensor.requires_grad_().data_ptr() for tensor in call.present.values()}
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        call()
    assert {tensor.data_ptr() for tensor in saved} == arguments
