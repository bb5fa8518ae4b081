"""Deformable convolution with bfloat16 products, forced on whatever CPU runs the tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import bfloat16, float32
from torch.nn.functional import conv2d
from torch.testing import assert_close

import adaconv
from adaconv.ops.deform_conv import cpu_bfloat16
from adaconv.runtime.cpu import host
from tests import calls


@pytest.fixture
def products(monkeypatch):
    """Send tiny calls down the path in chunks of at most 120 pixels. Lists its passes."""
    passes, original = [], cpu_bfloat16._Pass
    monkeypatch.setattr(cpu_bfloat16, "_Pass", lambda *a: passes.append(a) or original(*a))
    monkeypatch.setattr(cpu_bfloat16, "_has_instructions", lambda: True)
    for name in ("_MIN_OUTPUTS", "_MIN_DEPTH", "_MIN_PIXELS", "_CHUNK_BYTES"):
        monkeypatch.setattr(cpu_bfloat16, name, 1)
    monkeypatch.setattr(cpu_bfloat16, "_CHUNK_PIXELS", 120)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield passes
    torch.set_num_threads(threads)


def build(weight_dtype=float32, **options):
    call = calls.deform_conv(**{"size": (11, 13), "channels": 128, "outputs": 10} | options)
    input, _, weight, _, _ = call.tensors.values()
    return call.having(input=input.bfloat16(), weight=weight.to(weight_dtype))


def relative_error(found, exact):
    return ((found - exact).abs().max() / exact.abs().max().clamp(min=1e-9)).item()


def assert_as_accurate_as_conv2d(call):
    input, weight = torch.randn(2, 64, 8, 8).double(), torch.randn(16, 64, 3, 3).double()
    plain = relative_error(conv2d(input.bfloat16(), weight.bfloat16()), conv2d(input, weight))
    with adaconv.backend("reference"):
        exact = call.to(dtype=torch.float64).results()
    for name, found in call.results().items():
        assert found.dtype == call.tensors.get(name, call.tensors["input"]).dtype, name
        assert relative_error(found, exact[name]) <= 3 * plain, name


@given(
    options=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 3),
            "size": st.sampled_from([(4, 5), (11, 13)]),
            "outputs": st.sampled_from([5, 19]),
            "offset_groups": st.sampled_from([1, 2, 4]),
            "kernel": st.sampled_from([(3, 3), (1, 1), (3, 4)]),
            "stride": st.sampled_from([1, (2, 1)]),
            "dilation": st.sampled_from([1, (1, 2)]),
            "bias": st.booleans(),
            "mask": st.booleans(),
            "weight_dtype": st.sampled_from([float32, bfloat16]),
        }
    ),
    layout=st.sampled_from(calls.LAYOUTS),
)
def test_matches_the_reference(products, options, layout):
    products.clear()
    call = build(**options)
    call = call.having(**{name: calls.lay_out(each, layout) for name, each in call.present.items()})
    assert_as_accurate_as_conv2d(call)
    assert len(products) == 2


@pytest.mark.parametrize("channels", [16, 48])
def test_narrower_blocks_in_a_bfloat16_model(products, channels):
    assert_as_accurate_as_conv2d(build(channels=channels).to(dtype=bfloat16))
    assert products


def test_many_chunks_do_not_wear_down_the_weight_gradient(products, monkeypatch):
    monkeypatch.setattr(cpu_bfloat16, "_CHUNK_PIXELS", 1)
    assert_as_accurate_as_conv2d(build())


@pytest.mark.parametrize("name", ["input", "offset", "weight", "bias", "mask"])
def test_a_gradient_alone_has_the_same_bits(products, name):
    call = build()
    assert torch.equal(call.results(wanted=[name])[name], call.results()[name])


def test_a_nan_offset_spoils_only_its_pixel(products):
    call = build()
    expected = call()
    # Rounding by addition would carry this NaN's bits into a zero.
    call.tensors["offset"].view(torch.int32)[1, 20, 2, 3] = 2**31 - 1
    expected[1, :, 2, 3] = torch.nan
    results = call.results()
    assert_close(results["output"], expected, rtol=0, atol=0, equal_nan=True)
    assert results["input"][0].isfinite().all()


def test_rounding_is_to_the_nearest():
    # An odd last bit rules out ties.
    values = (torch.randint(-(2**31), 2**31, (11, 3, 70, 9)).int() | 1).view(float32)
    values[0, 0, 0, :3] = torch.tensor([torch.inf, -torch.inf, torch.finfo(float32).max])
    found = torch.empty_like(values, dtype=bfloat16)
    cpu_bfloat16._convert(found, values)
    assert_close(found, values.bfloat16(), rtol=0, atol=torch.finfo(bfloat16).tiny, equal_nan=True)


def test_training_under_autocast_after_inference(products, monkeypatch):
    monkeypatch.setattr(cpu_bfloat16, "_scratch", cpu_bfloat16.Scratch())
    call = build().to(dtype=float32)
    with torch.autocast("cpu", bfloat16):
        with torch.inference_mode():
            expected = call()
        assert torch.equal(call.results()["output"], expected)
    assert len(products) == 3


@pytest.mark.parametrize(
    ("options", "suits"),
    [
        ({}, True),
        ({"groups": 2}, False),
        ({"outputs": 64}, False),
        ({"channels": 124}, False),
        ({"size": (4, 4)}, False),
        ({"weight_dtype": torch.float16}, False),
    ],
)
def test_only_wide_calls_take_the_path(monkeypatch, options, suits):
    monkeypatch.setattr(cpu_bfloat16, "_has_instructions", lambda: True)
    assert cpu_bfloat16.suits(*build(**{"outputs": 128} | options).tensors.values()) == suits


def test_emulated_bfloat16_is_not_used(monkeypatch):
    monkeypatch.setattr(host, "FEATURES", frozenset({"avx2", "avx512f", "avx512bw"}))
    assert not cpu_bfloat16.suits(*build(outputs=128).tensors.values())
