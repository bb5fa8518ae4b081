"""Random shapes, options and layouts against the float64 reference, with bounds checks on.

Kernels are compiled for a dtype and a few sizes, so those come from short lists.
"""

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32, float64

from tests import calls
from tests.calls import LAYOUTS, assert_matches_reference, lay_out
from tests.support import torch_threads

DTYPES = [float32, float64, bfloat16, float16]
WILD = [torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**63, 1e6, -1e6]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def windows(draw, longest, kernel_w=None):
    """A kernel, stride, padding and dilation, and a size that they fit."""
    kernel = draw(st.integers(1, 4)), kernel_w or draw(st.integers(1, 3))
    stride, padding, dilation = draw(pairs(1, 3)), draw(pairs(0, 4)), draw(pairs(1, 3))
    axes = zip(kernel, padding, dilation, strict=True)
    size = [max(d * (k - 1) + 1 - 2 * p, 1) + draw(st.integers(0, longest)) for k, p, d in axes]
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return window | {"size": tuple(size)}


def check_random_calls(backend, dtype, build, arguments, examples=30):
    """`arguments(draw, longest)` draws `build`'s arguments for maps of about that side."""
    if backend.name == "reference":
        examples = 4  # It is its own oracle, so only layouts and dtypes are at stake.

    @settings(max_examples=3 if backend.interpreted else examples)
    @given(st.data())
    def check(data):
        draw = data.draw
        torch.manual_seed(draw(st.integers(0, 1000)))
        batch = draw(st.integers(1, 2 if backend.interpreted else 4))
        call = build(batch, **arguments(draw, 5 if backend.interpreted else 36))
        call = call.to(backend.device, dtype)
        layouts = st.sampled_from(LAYOUTS)
        call = call.having(**{k: lay_out(v, draw(layouts)) for k, v in call.present.items()})
        note(call)
        with torch_threads(draw(st.sampled_from([1, 3]))):
            assert_matches_reference(call, draw(layouts))

    check()


@pytest.mark.parametrize(
    ("dtype", "kernel_w", "width"),
    [
        (float32, 3, 4),
        (float32, 7, 16),
        (float32, 2, 1),
        (float32, 11, 3),
        (float32, 1, 40),
        (float64, 3, 4),
        (float64, 3, 8),
        (bfloat16, 3, 4),
        (float16, 7, 16),
    ],
)
def test_involution(backend, dtype, kernel_w, width):
    def arguments(draw, longest):
        groups = draw(st.integers(1, 2 if backend.interpreted else 6))
        return draw(windows(longest, kernel_w)) | {"groups": groups, "width": width}

    check_random_calls(backend, dtype, calls.involution, arguments, examples=15)


@pytest.mark.parametrize("dtype", DTYPES)
def test_box(backend, dtype):
    def arguments(draw, longest):
        return {
            "size": draw(pairs(1, longest)),
            "channels": draw(st.integers(1, longest // 2)),
            "filters": draw(st.integers(1, 5)),
            "stride": draw(st.sampled_from([1, 1, 2, (3, 1), (2, 3)])),
            "normalize": draw(st.booleans()),
            "exact": draw(st.booleans()),
        }

    check_random_calls(backend, dtype, calls.box, arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_deform_conv(backend, dtype):
    def arguments(draw, longest):
        offset_groups = draw(st.integers(1, 3))
        channels = offset_groups * draw(st.sampled_from([1, 3, 4, 16, 20]))
        most = 4 if backend.interpreted else channels
        groups = draw(st.sampled_from([n for n in range(1, most + 1) if channels % n == 0]))
        return draw(windows(longest // 2)) | {
            "channels": channels,
            "outputs": groups * draw(st.integers(1, 1 + 40 // groups)),
            "groups": groups,
            "offset_groups": offset_groups,
            "bias": draw(st.booleans()),
            "mask": draw(st.booleans()),
        }

    check_random_calls(backend, dtype, calls.deform_conv, arguments, examples=20)


@pytest.mark.parametrize("dtype", DTYPES)
def test_deform_aggregate(backend, dtype):
    def arguments(draw, longest):
        return draw(windows(longest // 2)) | {
            "groups": draw(st.integers(1, 5)),
            "width": draw(st.sampled_from([1, 3, 4, 16, 20])),
            "scale": draw(st.sampled_from([1.0, 2.0, 1.2345])),
        }

    check_random_calls(backend, dtype, calls.deform_aggregate, arguments, examples=20)


@pytest.mark.parametrize("dtype", DTYPES)
def test_roi_pool(backend, dtype):
    def arguments(draw, longest):
        return {
            "size": draw(pairs(1, longest)),
            "channels": draw(st.sampled_from([1, 4, 16, 35])),
            "bins": draw(pairs(1, 1 + longest // 5)),
            "samples": draw(st.integers(0, 3)),
            "offset": draw(st.booleans()),
            "count": draw(st.integers(1, longest // 2)),
        }

    check_random_calls(backend, dtype, calls.roi_pool, arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_psroi_pool(backend, dtype):
    def arguments(draw, longest):
        side = st.integers(1, 1 + longest // 5)
        return {
            "size": draw(pairs(1, longest)),
            "classes": draw(st.integers(1, 3)),
            "width": draw(st.sampled_from([1, 4, 21])),
            "group_size": draw(st.integers(1, 3)),
            "bins": draw(side),
            "parts": draw(side),
            "samples": draw(st.integers(1, 4)),
            "offset": draw(st.booleans()),
            "count": draw(st.integers(1, longest // 2)),
        }

    check_random_calls(backend, dtype, calls.psroi_pool, arguments)


# Large enough to be cut into several tiles, panels and channel blocks, with remainders.
LARGE = [
    (calls.involution, {"size": (70, 301), "groups": 2, "width": 16, "kernel": (3, 7)}),
    (calls.involution, {"size": (45, 47), "groups": 9, "width": 16, "kernel": (7, 7), "stride": 2}),
    (calls.involution, {"size": (150, 531), "groups": 2, "width": 3, "stride": (1, 2)}),
    (calls.involution, {"batch": 70, "size": (3, 2), "groups": 83}),
    (calls.box, {"size": (131, 301), "channels": 19, "filters": 3}),
    (calls.box, {"batch": 70, "size": (3, 2), "channels": 83, "stride": 2}),
    (calls.deform_conv, {"size": (61, 67), "channels": 40, "outputs": 70}),
    (calls.deform_conv, {"size": (9, 11), "channels": 528, "outputs": 270, "offset_groups": 1}),
    (calls.deform_conv, {"batch": 48, "size": (3, 4), "channels": 83, "offset_groups": 83}),
    (calls.deform_aggregate, {"size": (61, 67), "groups": 3, "width": 16}),
    (calls.deform_aggregate, {"batch": 48, "size": (3, 4), "groups": 83}),
    (calls.roi_pool, {"size": (38, 50), "channels": 147, "bins": (7, 7), "count": 20}),
    (calls.roi_pool, {"size": (150, 171), "channels": 16, "samples": 2, "count": 300}),
    (calls.roi_pool, {"size": (90, 101), "channels": 300, "bins": (3, 5), "samples": 2}),
    (calls.psroi_pool, {"size": (38, 50), "width": 21, "group_size": 7, "bins": 7, "count": 70}),
]


@pytest.mark.parametrize(("layout", "threads"), [("contiguous", 2), ("channels_last", 7)])
@pytest.mark.parametrize(("build", "arguments"), LARGE)
def test_many_tiles(backend, build, arguments, layout, threads):
    if backend.interpreted or backend.name == "reference":
        pytest.skip("needs compiled kernels")
    call = build(**arguments).to(backend.device)
    call = call.having(**{name: lay_out(each, layout) for name, each in call.present.items()})
    with torch_threads(threads):
        assert_matches_reference(call, layout)


@pytest.mark.parametrize("build", calls.BUILDERS[1:])
def test_wild_coordinates_spoil_only_the_outputs_that_use_them(backend, build):
    @settings(max_examples=3 if backend.interpreted else 25)
    @given(st.integers(0, 1000), st.lists(st.sampled_from(WILD), min_size=3, max_size=8))
    def check(seed, values):
        torch.manual_seed(seed)
        call = build().to(backend.device)
        clean = call()
        with_rois = "rois" in call.tensors
        names = ["boxes"] if build is calls.box else ["offset", "rois"][: 1 + with_rois]
        # The first image, RoI or channel keeps its coordinates.
        for name in names:
            coordinates = call.tensors[name][1:, 1:] if name == "rois" else call.tensors[name][1:]
            for value in values:
                coordinates[tuple(torch.randint(n, ()) for n in coordinates.shape)] = value
        output = call.results()["output"]
        kept = (slice(None), slice(2)) if build is calls.box else 0
        torch.testing.assert_close(output[kept], clean[kept])
        if not any(call.tensors[name].isnan().any() for name in names):
            assert output.isfinite().all()

    check()
