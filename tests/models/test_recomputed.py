"""RedNet's stem runs twice in training, which nothing but the memory may show."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import adaconv
from adaconv.bench.timing import peak_bytes


@pytest.fixture
def stems():
    stem = adaconv.create_model("rednet26").backbone.stem
    return stem, nn.Sequential(*deepcopy(stem))


def test_gradients_and_statistics_are_those_of_one_run(stems):
    images = torch.randn(2, 3, 20, 24)
    for stem in stems:
        with adaconv.backend("reference"):
            loss = stem(images).square().mean()
        stem.eval()
        loss.backward(retain_graph=True)
        loss.backward()
        assert not any(part.training for part in stem.modules())
    assert_close(*(stem.state_dict() for stem in stems))
    assert_close(*([each.grad for each in stem.parameters()] for stem in stems))


def test_borrowed_parameters_get_their_gradients(stems):
    images, gradients = torch.randn(2, 3, 20, 24), []
    borrowed = {k: torch.randn_like(v).requires_grad_() for k, v in stems[0].named_parameters()}
    for stem in stems:
        loss = torch.func.functional_call(stem, borrowed, images).square().mean()
        gradients.append(torch.autograd.grad(loss, list(borrowed.values())))
    assert_close(*gradients)


def test_a_hook_runs_once(stems):
    seen = []
    stems[0][2].register_forward_hook(lambda *call: seen.append(call))
    stems[0](torch.randn(2, 3, 20, 24)).sum().backward()
    assert len(seen) == 1


def test_only_the_output_is_kept(stems):
    images = torch.randn(2, 3, 64, 64)
    kept, plain = (peak_bytes(lambda s=s: [s(images) for _ in range(8)], "cpu") for s in stems)
    assert kept < plain / 2
