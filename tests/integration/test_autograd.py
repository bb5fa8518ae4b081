"""Checkpointing, higher and forward-mode derivatives, and `torch.func`."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import adaconv
from tests import calls
from tests.integration.subjects import as_function, step


@pytest.fixture
def pure(subject):
    """A float64 function, its arguments, an upstream gradient, and the kernels' gradients."""
    model, tensors = subject.model(torch.float64), subject.tensors(dtype=torch.float64)
    output, *gradients = step(model, tensors).values()
    return *as_function(model, tensors), calls.upstream(output), tuple(gradients)


def _dot(left, right):
    return sum((a * b).sum() for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(subject, reentrant):
    model, tensors = subject.model(), subject.tensors()

    def forward(given):
        def block(*values):
            return model(dict(zip(given, values, strict=True)))

        return checkpoint(block, *given.values(), use_reentrant=reentrant)

    assert_close(step(model, tensors, forward), step(model, tensors))


def test_second_derivatives_match_differences_of_the_first(pure):
    function, values, grad_output, _ = pure
    direction = [torch.randn_like(value) for value in values]

    def gradients(distance, **options):
        moved = [
            (v + distance * d).requires_grad_() for v, d in zip(values, direction, strict=True)
        ]
        # The square makes the upstream gradient depend on the arguments too.
        loss = (function(*moved).square() * grad_output).sum()
        return moved, torch.autograd.grad(loss, moved, **options)

    leaves, first = gradients(0, create_graph=True)
    second = torch.autograd.grad(_dot(first, direction), leaves)
    for found, after, before in zip(second, gradients(1e-7)[1], gradients(-1e-7)[1], strict=True):
        assert_close(found, (after - before) / 2e-7, rtol=0, atol=1e-6 * found.abs().max().item())


def test_func_grad(pure):
    function, values, grad_output, gradients = pure
    grad = torch.func.grad(lambda values: (function(*values) * grad_output).sum())
    assert_close(grad(values), gradients)


def test_forward_mode(pure):
    function, values, grad_output, gradients = pure
    tangents = tuple(torch.randn_like(value) for value in values)
    _, tangent = torch.func.jvp(function, values, tangents)
    assert_close((tangent * grad_output).sum(), _dot(gradients, tangents))
    with forward_ad.dual_level():
        dual = function(*map(forward_ad.make_dual, values, tangents))
        assert_close(forward_ad.unpack_dual(dual).tangent, tangent)


def test_vmap_over_every_tensor(subject):
    model, examples = subject.model(), [subject.tensors() for _ in range(2)]
    stacked = {name: torch.stack([each[name] for each in examples]) for name in examples[0]}
    assert_close(torch.vmap(model)(stacked), torch.stack([model(each) for each in examples]))


def test_per_sample_gradients(pure):
    function, (input, *others), grad_output, gradients = pure
    grad = torch.func.grad(lambda others, input: (function(input, *others) * grad_output).sum())
    if not others:
        pytest.skip("it has only an input")
    per_sample = torch.vmap(grad, (None, 0))(others, torch.stack([2 * input, input]))
    assert_close([each[1] for each in per_sample], gradients[1:])


def test_a_batch_of_upstream_gradients(pure):
    function, values, grad_output, gradients = pure
    leaves = [value.requires_grad_() for value in values]
    batch = torch.stack([torch.ones_like(grad_output), grad_output])
    batched = torch.autograd.grad(function(*leaves), leaves, batch, is_grads_batched=True)
    assert_close([each[1] for each in batched], gradients)


def test_the_backward_pass_keeps_the_backend_of_its_forward_pass():
    def matrix_products(context):
        call = calls.box()
        with context:
            output = call.having(input=call.tensors["input"].requires_grad_())()
        with torch.profiler.profile() as profile:
            output.sum().backward()
        return any(event.name == "aten::matmul" for event in profile.events())

    assert matrix_products(adaconv.backend("reference"))
    assert not matrix_products(adaconv.backend("numba"))
