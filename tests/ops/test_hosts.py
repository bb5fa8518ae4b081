"""The register tiles and the divisions of work that other machines choose."""

import pytest
import torch

from tests import calls
from tests.support import run_python


def _convolve_as(vector_bytes, registers):
    from adaconv.runtime.cpu import host

    # LLVM splits vectors that are too wide, so any host can run any other's tiles.
    host.VECTOR_BYTES, host.REGISTERS = vector_bytes, registers
    torch.manual_seed(0)
    calls.assert_matches_reference(calls.deform_conv(2, (13, 15), channels=64, outputs=120))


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
