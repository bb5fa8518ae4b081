"""Bad arguments get an error that names them, before any kernel runs."""

import pytest
from torch import zeros

import adaconv
from tests import calls
from tests.calls import box, deform_aggregate, deform_conv, involution, psroi_pool, roi_pool

TENSORS = [(build, name) for build in calls.BUILDERS for name in build().tensors]

MISTAKES = [
    (involution, {"kernel": zeros(2, 3, 3, 3, 5, 7)}, "groups must divide input's 8 channels"),
    (
        involution,
        {"stride": 2},
        r"kernel must have shape \(2, 2, 3, 3, 3, 4\).*got \(2, 2, 3, 3, 5",
    ),
    (involution, {"stride": 0}, "stride must be between 1 and"),
    (involution, {"stride": (1, 1, 1)}, r"stride must be an int or an \(h, w\) pair"),
    (involution, {"padding": -1}, "padding must be between 0 and"),
    (involution, {"dilation": 9}, "smaller than the kernel"),
    (involution, {"kernel": zeros(2, 2, 0, 3, 5, 7)}, "kernel size must be at least 1"),
    (box, {"boxes": zeros(4, 2, 4)}, r"boxes must have shape \(3, 2, 4\)"),
    (box, {"boxes": zeros(3, 2, 5)}, r"boxes must have shape \(3, 2, 4\)"),
    (box, {"input": zeros(2, 3, 0, 7)}, "height and width of at least 1"),
    (box, {"stride": 2**40}, "stride must be between 1 and 16384"),
    (deform_conv, {"offset": zeros(2, 9, 5, 7)}, "offset needs 18 channels.*got 9"),
    (deform_conv, {"offset": zeros(2, 54, 5, 7)}, "groups must divide input's 8 channels"),
    (deform_conv, {"offset": zeros(2, 36, 5, 6)}, r"offset must have shape \(2, 36, 5, 7\)"),
    (deform_conv, {"mask": zeros(2, 9, 5, 7)}, r"mask must have shape \(2, 18, 5, 7\)"),
    (deform_conv, {"weight": zeros(6, 3, 3, 3)}, r"weight must have shape \(O, 8 / groups"),
    (deform_conv, {"weight": zeros(6, 2, 3, 3)}, "groups dividing O"),
    (deform_conv, {"bias": zeros(5)}, r"bias must have shape \(6,\)"),
    (deform_aggregate, {"groups": 3}, "groups must divide input's 8 channels; got 3"),
    (deform_aggregate, {"groups": 4}, r"offset must have shape \(2, 5, 7, 72\)"),
    (deform_aggregate, {"mask": zeros(2, 5, 7, 9)}, r"mask must have shape \(2, 5, 7, 18\)"),
    (roi_pool, {"rois": zeros(4, 4)}, r"rois must have shape \(4, 5\)"),
    (roi_pool, {"offset": zeros(4, 2, 3, 2)}, r"offset must have shape \(4, 2, 2, 3\)"),
    (roi_pool, {"output_size": 0}, "output_size must be between 1 and"),
    (roi_pool, {"sampling_ratio": 10**6}, "sampling_ratio must be between"),
    (psroi_pool, {"group_size": 3}, "= 18 channels; got 8"),
    (psroi_pool, {"offset": zeros(4, 6, 2, 2)}, "M divides output_dim = 2; got 6"),
    (psroi_pool, {"offset": zeros(4, 3, 2, 2)}, r"offset must have shape \(4, 2, 2, 2\)"),
    (psroi_pool, {"part_size": 3}, r"offset must have shape \(4, 4, 3, 3\)"),
]


@pytest.mark.parametrize(("build", "arguments", "message"), MISTAKES)
def test_wrong_shape_or_option(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        build().having(**arguments)()


@pytest.mark.parametrize(("build", "name"), TENSORS)
def test_wrong_kind_of_tensor(build, name):
    call = build()
    tensor = call.tensors[name]
    with pytest.raises(TypeError, match=f"{name} must be a tensor; got list"):
        call.having(**{name: tensor.tolist()})()
    with pytest.raises(TypeError, match=f"{name} must have dtype .*; got torch.int64"):
        call.having(**{name: tensor.long()})()
    with pytest.raises(ValueError, match=rf"{name} must have shape \(.*\); got \(1, "):
        call.having(**{name: tensor[None]})()
    with pytest.raises(ValueError, match="must be on input's device"):
        call.having(**{name: tensor.to("meta")})()


@pytest.mark.parametrize(
    ("build", "name"), [(involution, "kernel"), (deform_conv, "weight"), (deform_conv, "bias")]
)
def test_float64_values_do_not_mix_with_float32(build, name):
    call = build()
    with pytest.raises(TypeError, match=f"{name} must have input's dtype, torch.float32"):
        call.having(**{name: call.tensors[name].double()})()


def test_a_fractional_size_is_refused():
    with pytest.raises(TypeError, match=r"stride must be an int; got 1\.5"):
        involution().having(stride=1.5)()


def test_an_unknown_backend_is_refused():
    with (
        pytest.raises(ValueError, match=r"backend must be one of .*'cuda'"),
        adaconv.backend("cuda"),
    ):
        pass


@pytest.mark.parametrize("build", calls.BUILDERS)
def test_an_oversized_map_is_refused_before_anything_is_allocated(backend, build):
    call, side = build(size=(11, 11)).to(backend.device), 2**20
    huge = {
        name: tensor.new_zeros(()).expand([side if n == 11 else n for n in tensor.shape])
        for name, tensor in call.present.items()
        if 11 in tensor.shape
    }
    with pytest.raises(ValueError, match=f"at most 268435456 pixels; got {side}x{side}"):
        call.having(**huge)()
