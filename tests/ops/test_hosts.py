"""The register tiles and the divisions of work that other machines choose."""

import pytest
import torch

import adaconv
from adaconv.nn import Involution2d
from tests import calls
from tests.support import run_python, torch_threads


def _convolve_as(vector_bytes, registers):
    from adaconv.runtime.cpu import host

    # LLVM splits vectors that are too wide, so any host can run any other's tiles.
    host.VECTOR_BYTES, host.REGISTERS = vector_bytes, registers
    host.LANES = max(vector_bytes // 4, 8)
    torch.manual_seed(0)
    calls.assert_matches_reference(calls.deform_conv(2, (13, 15), channels=64, outputs=120))
    calls.assert_matches_reference(calls.box(1, (19, 150)))
    layer, input = Involution2d(48, 7).eval(), torch.randn(1, 48, 9, 11)
    with adaconv.backend("reference"):
        expected = layer(input)
    torch.testing.assert_close(layer(input), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(64, 32), (16, 32)], ids=["avx512", "neon"])
def test_register_tiles(shape):
    run_python(f"from tests.ops.test_hosts import _convolve_as; _convolve_as(*{shape})")


@pytest.mark.parametrize("build", calls.BUILDERS, ids=lambda build: build.__name__)
def test_work_divided_for_many_cores(build, monkeypatch):
    from adaconv.runtime.cpu import threads

    # One thread takes every task, which spares the machine a team of 64.
    monkeypatch.setattr(threads, "run", lambda worker, argument, _: worker(argument))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    calls.assert_matches_reference(build(3, (41, 37)))


ONE_IMAGE = [
    (calls.involution, {"groups": 1}),
    (calls.box, {"channels": 1, "filters": 8}),
    (calls.deform_conv, {"offset_groups": 1}),
    (calls.deform_conv, {"stride": 2, "dilation": 2, "groups": 8, "outputs": 8}),
    (calls.deform_aggregate, {"groups": 1, "scale": -1.5}),
    (calls.roi_pool, {"count": 3000, "bins": (7, 7), "samples": 1}),
]


@pytest.mark.parametrize(("build", "arguments"), ONE_IMAGE)
def test_one_narrow_image_divides_in_backward(build, arguments, monkeypatch):
    from adaconv.runtime.cpu import threads

    def run(worker, argument, count):
        counts.append(count)
        worker(argument)

    call, counts = build(1, (400, 45), **arguments), []
    monkeypatch.setattr(threads, "run", run)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    calls.assert_matches_reference(call)
    leaves = {name: call.tensors[name].requires_grad_() for name in call.differentiable}
    output = call.having(**leaves)()
    counts.clear()
    output.backward(torch.ones_like(output))
    assert max(counts) >= 8


@pytest.mark.parametrize("shift", [0.5, 9.0, 1000.0])
def test_strips_that_run_at_once_never_share_a_pixel(shift):
    call = calls.deform_conv(1, (160, 64), offset_groups=1)
    call.tensors["offset"].sign_().mul_(shift)
    with torch_threads(8):
        calls.assert_matches_reference(call)
        first = call.results()
        for _ in range(5):
            torch.testing.assert_close(call.results(), first, rtol=0, atol=0)
