"""What only a GPU can show."""

import pytest
import torch
from torch.testing import assert_close

import adaconv
from tests import calls

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("device"),
]
every_operator = pytest.mark.parametrize("build", calls.BUILDERS)


@every_operator
def test_a_graph_replays_with_new_values(build):
    call = build().to("cuda")
    grad_output = torch.randn_like(call())
    call.results(grad_output)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call.results(grad_output)
    call.tensors["input"].normal_()
    graph.replay()
    assert_close(captured, call.results(grad_output))


@every_operator
def test_kernels_run_on_the_current_stream(build):
    call = build().to("cuda")
    grad_output = torch.randn_like(call())
    expected = call.results(grad_output)
    late = torch.zeros_like(call.tensors["input"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        found = call.having(input=late.copy_(call.tensors["input"])).results(grad_output)
    torch.cuda.synchronize()
    assert_close(found, expected)


@every_operator
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device(build):
    call = build()
    assert_close(call.to("cuda:1").results(), call.to("cuda:0").results(), check_device=False)


@every_operator
def test_a_misaligned_input_follows_an_aligned_one(build):
    call = build().to("cuda")
    input, expected = call.tensors["input"], call.results()
    shifted = input.new_empty(input.numel() + 1)[1:].view_as(input).copy_(input)
    assert_close(call.having(input=shifted).results(), expected)


@every_operator
def test_a_batch_past_65535(build):
    calls.assert_matches_reference(build(batch=70_000, size=(2, 3)).to("cuda", torch.float64))


@every_operator
@pytest.mark.usefixtures("deterministic")
def test_deterministic_gradients_repeat_bit_for_bit(build):
    call = build(batch=8, size=(64, 64)).to("cuda")
    first = call.results()
    for _ in range(5):
        assert_close(call.results(), first, rtol=0, atol=0)


@pytest.mark.parametrize(("allowed", "error"), [(True, 5e-4), (False, 2e-6)])
def test_the_accuracy_of_float32_products(allowed, error):
    call = calls.deform_conv(size=(20, 24), channels=256, outputs=256).to("cuda")
    with adaconv.backend("reference"):
        exact = call.to(dtype=torch.float64).results()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        for name, found in call.results().items():
            assert (found - exact[name]).norm() <= error * exact[name].norm(), name


WIDE = [
    (calls.involution, {"groups": 1, "width": 32}),
    (calls.box, {"channels": 32, "filters": 1}),
    (calls.deform_conv, {"channels": 32, "outputs": 32, "offset_groups": 1}),
    (calls.deform_aggregate, {"groups": 1, "width": 32}),
    (calls.roi_pool, {"channels": 32}),
]


def test_tensors_past_two_to_the_31_elements():
    # One test for all, so that two never hold their memory at once.
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of free GPU memory")
    for build, arguments in WIDE:
        _check_the_last_of_many_images(build(1, (256, 256), **arguments).to("cuda", torch.float16))
        torch.cuda.empty_cache()


def _check_the_last_of_many_images(call):
    batch = 2**31 // call.tensors["input"].numel() + 2
    grad_output = torch.randn_like(call())
    expected = call.results(grad_output, ["input"])
    if "rois" in call.tensors:
        call.tensors["rois"][:, 0] = batch - 1
        names = {"input"}
    else:
        names = {"input", "kernel", "offset", "mask"} & call.present.keys()
        grad_output = grad_output.repeat(batch, 1, 1, 1)
    copies = {name: torch.cat([call.tensors[name]] * batch) for name in names}
    for name, found in call.having(**copies).results(grad_output, ["input"]).items():
        assert_close(found[-len(expected[name]) :], expected[name], rtol=2e-3, atol=2e-3)
