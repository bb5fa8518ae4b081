"""What the compiler makes of the kernels for an A100 and an H100. Needs no GPU."""

import json
import re
from functools import cache

import pytest

from tests.gpu.layers import DTYPES, LAYERS
from tests.support import run_python

pytest.importorskip("triton")

# Turing has the least shared memory of the cards that PyTorch supports.
MAX_SHARED = 64 * 1024
# Bytes. The assembler spills a few registers by choice, to fit one more program on the chip.
MAX_SPILL = 32


@cache
def compiled(capability, dtype):
    code = f"from tests.gpu.compiler import report; report({capability}, {dtype!r})"
    return json.loads(run_python(code, TRITON_INTERPRET="0"))


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture
def layers(capability, dtype):
    return compiled(capability, dtype)


def uses(kernel, pattern):
    return any(re.search(pattern, instruction) for instruction in kernel["instructions"])


def kernels(layer, *names):
    found = [kernel for kernel in layer["kernels"] if kernel["name"] in names]
    assert {kernel["name"] for kernel in found} == set(names)
    return found


def test_every_layer_compiles_and_fits_in_shared_memory(layers, dtype):
    assert layers.keys() == {name for name, layer in LAYERS.items() if dtype in layer.dtypes}
    for name, layer in layers.items():
        assert max(kernel["shared"] for kernel in layer["kernels"]) <= MAX_SHARED, name


def test_tiles_fit_in_registers(layers):
    spills = [
        (name, kernel["name"], kernel["spilled"])
        for name, layer in layers.items()
        for kernel in layer["kernels"]
        if kernel["spilled"] > MAX_SPILL
    ]
    assert not spills


def test_a_new_batch_or_image_size_compiles_nothing(layers):
    assert not [name for name, layer in layers.items() if layer["recompiled"]]


def test_gathers_load_sixteen_bytes(layers):
    gathers = [
        *kernels(layers["involution channels-last"], "_filter", "_correlate"),
        *kernels(layers["conv"], "convolve", "weight_gradient", "data_gradients"),
        *kernels(layers["aggregate"], "_forward"),
    ]
    for kernel in gathers:
        assert uses(kernel, r"ld\.global.*\.(v4\.b32|v2\.b64)"), kernel


def test_planar_maps_are_not_assumed_to_be_aligned(layers):
    for kernel in layers["involution"]["kernels"] + layers["box"]["kernels"]:
        assert not uses(kernel, r"\.v[24]\."), kernel


def test_products_run_on_tensor_cores(layers, capability, dtype):
    unit = "wgmma" if capability == 90 and dtype != "float64" else r"mma\.sync"
    operand = {"float32": "tf32", "bfloat16": "bf16", "float16": "f16", "float64": "f64"}[dtype]
    for kernel in kernels(layers["conv"], "convolve", "weight_gradient", "data_gradients"):
        assert uses(kernel, rf"{unit}.*\.{operand}"), kernel


def test_tf32_follows_the_setting_for_convolutions(capability):
    layer = compiled(capability, "float32")["conv without TF32"]
    assert not any(uses(kernel, "tf32") for kernel in layer["kernels"])


def test_deterministic_mode_has_no_float_atomics(layers):
    for name, layer in layers.items():
        floats = any(uses(kernel, r"(atom|red)\..*\.f(32|64)") for kernel in layer["kernels"])
        scatters = not name.startswith(("involution", "box"))
        assert floats == (scatters and not LAYERS[name].deterministic), name


def test_hopper_adds_four_floats_in_one_atomic():
    layers = compiled(90, "float32")
    for name in ("conv", "aggregate", "roi"):
        assert any(uses(kernel, r"(atom|red)\..*v4") for kernel in layers[name]["kernels"]), name
