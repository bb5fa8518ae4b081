import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

import adaconv
from adaconv.runtime.backend import BACKENDS

# Every load and store of a CPU kernel is checked, in every test.
os.environ.setdefault("ADACONV_CHECK_BOUNDS", "1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


pytest.register_assert_rewrite("tests.calls")


class Backend(NamedTuple):
    name: str
    device: str
    interpreted: bool  # Triton without a GPU: only tiny inputs are affordable.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Run the test on each backend in turn. Put its tensors on `backend.device`."""
    name = request.param
    if name == "triton":
        pytest.importorskip("triton")
    on_gpu = name == "triton" and torch.cuda.is_available()
    # TF32 would cost more accuracy than the tolerances allow.
    with adaconv.backend(name), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield Backend(name, "cuda" if on_gpu else "cpu", name == "triton" and not on_gpu)
