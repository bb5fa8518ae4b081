"""The layers against the originals' outputs and gradients."""

import pytest
import torch

from adaconv import nn
from tests.support import load_vector, vector_names

LAYERS = {"involution": nn.Involution2d, "box_conv": nn.BoxConv2d, "shapeconv": nn.ShapeConv2d}
CASES = [(family, name) for family in LAYERS for name in vector_names(family)]


def part(tensors, prefix):
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def load(family, name, device="cpu"):
    tensors, config = load_vector(family, name, device)
    mode = config.pop("mode")
    layer = LAYERS[family](**config, device=device, dtype=torch.float64)
    layer.load_state_dict(part(tensors, "state."))
    return layer.train(mode == "train"), tensors


@pytest.mark.parametrize(("family", "name"), CASES)
def test_output_and_every_gradient(family, name, backend):
    if backend.interpreted:
        pytest.skip("the operators' own tests cover interpreted Triton")
    layer, tensors = load(family, name, backend.device)
    input = tensors["input"].double().requires_grad_()
    output = layer(input)
    output.backward(tensors["grad_output"].double())
    found = {"output": output, "grad.input": input.grad}
    found |= {f"grad.{key}": parameter.grad for key, parameter in layer.named_parameters()}
    assert found.keys() == {key for key in tensors if key.startswith("grad.")} | {"output"}
    for key, value in found.items():
        expected = tensors[key]
        tolerance = 1e-9 if expected.dtype == torch.float64 else 1e-6 * expected.abs().max().item()
        torch.testing.assert_close(value, expected.double(), rtol=1e-9, atol=tolerance, msg=key)


@pytest.mark.parametrize("name", ["clip_exact", "clip_rounded"])
def test_clip_boxes_writes_the_originals_values(name):
    layer, tensors = load("box_conv", name)
    layer.clip_boxes()
    torch.testing.assert_close(
        dict(layer.named_parameters()), part(tensors, "clipped."), rtol=1e-12, atol=1e-12
    )
