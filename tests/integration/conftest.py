from dataclasses import replace

import pytest
import torch

from tests.integration.subjects import SUBJECTS


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=SUBJECTS, ids=lambda subject: subject.name)
def subject(request, device):
    """Each function and layer in turn, on each device."""
    return replace(request.param, device=device)
