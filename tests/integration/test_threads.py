"""The CPU kernels among torch's threads, Python's threads and forked workers."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import adaconv
from adaconv.runtime.backend import request
from adaconv.runtime.cpu import threads
from tests import calls
from tests.integration.subjects import SUBJECTS, step
from tests.support import torch_threads

# One image, with enough work to be shared among threads.
BUSY = [
    (calls.involution, {"groups": 8}),
    (calls.box, {"channels": 16}),
    (calls.deform_conv, {"channels": 32, "outputs": 32}),
    (calls.deform_aggregate, {"width": 16}),
    (calls.roi_pool, {"channels": 64, "count": 200}),
    (calls.psroi_pool, {"width": 21, "bins": 4, "count": 200}),
]


@pytest.fixture(params=BUSY, ids=lambda pair: pair[0].__name__)
def busy(request):
    build, arguments = request.param
    return build(1, (64, 72), **arguments)


def test_gradients_repeat_bit_for_bit(busy):
    with torch_threads(4):
        first = busy.results()
        for _ in range(5):
            assert_close(busy.results(), first, rtol=0, atol=0)


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_gradients_of_layers_repeat_bit_for_bit(subject):
    model, tensors = subject.model(), subject.tensors(3, (33, 40))
    with torch_threads(4):
        assert_close(step(model, tensors), step(model, tensors), rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_both_passes_of_one_image_use_as_many_threads_as_torch(busy, count, monkeypatch):
    used, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *call: (used.append(call[-1]), run(*call)))
    with torch_threads(count):
        output = busy.having(input=busy.tensors["input"].requires_grad_())()
        assert max(used) == count
        used.clear()
        output.backward(output)
        assert max(used) == count


def test_a_torch_without_openmp_gives_the_same_bits(busy, monkeypatch):
    with torch_threads(3):
        expected = busy.results()
        monkeypatch.setattr(threads, "_openmp", None)
        assert_close(busy.results(), expected, rtol=0, atol=0)


def test_several_python_threads(busy):
    scaled = [busy.having(input=busy.tensors["input"] * factor) for factor in range(1, 9)]
    with torch_threads(2), ThreadPoolExecutor(4, initializer=torch.get_num_threads) as pool:
        expected = [call.results() for call in scaled]
        assert_close(list(pool.map(calls.Call.results, scaled)), expected, rtol=0, atol=0)


def test_a_backend_block_holds_for_its_own_thread_only():
    with adaconv.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: request.name).result() == "auto"


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_after_the_parent_used_its_threads(busy):
    with torch_threads(2):
        expected = busy()
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 600}
        loader = DataLoader([busy] * 2, batch_size=None, collate_fn=calls.Call.__call__, **options)
        assert_close(list(loader), [expected] * 2)
