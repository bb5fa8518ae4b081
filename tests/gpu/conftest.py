import pytest
import torch

import adaconv


@pytest.fixture
def device():
    """Run the test on Triton: on a GPU if there is one, or else interpreted."""
    pytest.importorskip("triton")
    with adaconv.backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def deterministic():
    # The reference's cuBLAS calls would raise; the kernels make no difference between the two.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
