import copy
import pickle

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import adaconv
from adaconv import convert, parameter_groups, widen_stem
from adaconv.nn import DeformConv2dPack, Involution2d, ModulatedDeformConv2dPack, ShapeConv2d

KINDS = ["deform", "shape", "involution", "box"]
KEEPING = [("shape", {}), ("deform", {}), ("deform", {"modulated": True})]
NETWORKS = {
    "torchvision": torchvision.models.mobilenet_v3_small,
    "timm": lambda: timm.create_model("tf_mobilenetv3_small_075"),
    "smp": lambda: smp.DeepLabV3Plus("efficientnet-b0", encoder_weights=None),
}


def block(channels=16):
    return nn.Conv2d(channels, channels, 3, padding=1)


def names_of(model, kind):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


@pytest.mark.filterwarnings("error:convert")
@pytest.mark.parametrize("library", NETWORKS)
@torch.no_grad()
def test_networks_keep_their_output_and_their_keys(library):
    model, input = NETWORKS[library]().double(), torch.randn(2, 3, 32, 48).double()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(input)
    expected, keys = model.eval()(input), model.state_dict().keys()
    for kind, options in KEEPING:
        converted = convert(copy.deepcopy(model), kind, **options)
        assert converted.state_dict().keys() > keys
        torch.testing.assert_close(converted(input), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    kernel=st.tuples(st.integers(1, 4), st.integers(2, 4)),
    padding=st.sampled_from(["same", "valid", 0, (1, 2)]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    dilation=st.integers(1, 2),
    target=st.sampled_from(KEEPING),
)
def test_every_padding_is_kept(kernel, padding, mode, dilation, target):
    conv = nn.Conv2d(4, 6, kernel, 1, padding, dilation, 2, padding_mode=mode)
    converted = pickle.loads(pickle.dumps(convert(conv, target[0], **target[1])))
    assert type(converted) is not nn.Conv2d
    input = torch.randn(1, 4, 7, 8)
    torch.testing.assert_close(converted(input), conv(input))


@pytest.mark.parametrize("kind", KINDS)
def test_dtype_device_mode_freezing_sharing_and_hooks_are_kept(kind):
    shared, calls = block(), []
    model = nn.Sequential(shared, block().eval().requires_grad_(False), shared).double()
    handle = model[1].register_forward_hook(lambda module, *_: calls.append(module))
    assert convert(model, kind) is model
    assert model[0] is model[2] is not shared
    assert all(m.training for m in model[0].modules())
    assert not any(m.training for m in model[1].modules())
    assert all(p.requires_grad for p in model[0].parameters())
    assert not any(p.requires_grad for p in model[1].parameters())
    input = torch.randn(2, 16, 5, 6).double()
    assert model(input).shape == input.shape
    handle.remove()
    model(input)
    assert calls == [model[1]]
    assert all(p.is_meta for p in convert(block().to("meta"), kind).parameters())


def test_tied_weights_stay_tied():
    model = nn.Sequential(block(), block())
    weight = model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="0, 1: its weight is shared"):
        convert(model, "involution")
    convert(model, "deform")
    assert model[0].weight is model[1].weight is weight


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (None, ["a.0", "ab", "b"]),
        ("a", ["a.0"]),
        ("a*", ["a.0", "ab"]),
        (["b", "*.0"], ["a.0", "b"]),
        (lambda name, conv: conv.in_channels == 8, ["b"]),
    ],
)
def test_selection(select, expected):
    parts = {"a": nn.Sequential(block(), nn.Conv2d(4, 4, 1)), "ab": block(), "b": block(8)}
    assert names_of(convert(nn.ModuleDict(parts), "shape", select), ShapeConv2d) == expected


def test_mistakes_are_errors_and_change_nothing():
    model = nn.Sequential(block())
    with pytest.raises(ValueError, match=r"'layer9' matches no nn\.Conv2d"):
        convert(model, "shape", ["0", "layer9"])
    with pytest.raises(ValueError, match="kind must be one of"):
        convert(model, "deformable")
    with pytest.raises(TypeError, match="modulate"):
        convert(model, "deform", modulate=True)
    assert type(model[0]) is nn.Conv2d


@pytest.mark.parametrize(
    ("build", "kind", "reason"),
    [
        (lambda: nn.Conv2d(16, 16, 1), "deform", "1x1"),
        (lambda: timm.layers.StdConv2d(4, 4, 3), "shape", r"own computation \(timm.StdConv2d"),
        (lambda: parametrizations.weight_norm(block()), "shape", "weight is computed"),
        (lambda: nn.LazyConv2d(4, 3), "deform", "lazy"),
        (lambda: nn.Conv2d(16, 32, 3, padding=1), "involution", "channel count"),
        (lambda: block(24), "involution", "group_channels must divide"),
        (lambda: nn.Conv2d(16, 16, 3), "box", "does not keep the size"),
        (lambda: block(6), "box", "num_filters must divide"),
    ],
)
def test_what_does_not_fit_is_kept_and_explained(build, kind, reason):
    conv = build()
    with pytest.warns(UserWarning, match=f"odd: .*{reason}"):
        assert convert(nn.ModuleDict({"odd": conv}), kind, "odd")["odd"] is conv


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_converting_twice_changes_nothing(kind):
    model = convert(nn.Sequential(block()), kind)
    modules = list(model.modules())
    assert list(convert(model, kind).modules()) == modules


@pytest.mark.filterwarnings("ignore:convert")
@pytest.mark.parametrize("kind", ["involution", "box"])
def test_new_weights_fit_a_residual_network_at_an_odd_size(kind):
    model = convert(timm.create_model("test_resnet", num_classes=5), kind)
    assert names_of(model, (Involution2d, adaconv.nn.BoxConv2d))
    model(torch.randn(2, 3, 37, 45)).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("kind", [None, "shape", "deform"])
def test_widened_stems(kind):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), block(4))
    model = convert(model, kind) if kind else model
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    input = torch.randn(1, 7, 6, 6)
    unchanged = widen_stem(copy.deepcopy(model), 7, fill="zeros")
    torch.testing.assert_close(unchanged(input), model(input[:, :3]))
    weight = model.requires_grad_(False)[0].weight
    stem = widen_stem(model, 7)[0]
    assert torch.equal(stem.weight, torch.cat([weight, weight, weight[:, :1]], 1))
    assert not stem.weight.requires_grad
    with pytest.raises(ValueError, match="no convolution of 3 input channels"):
        widen_stem(model, 8)


def test_parameter_groups_use_the_papers_rates():
    v1, v2 = DeformConv2dPack(2, 2, 3), ModulatedDeformConv2dPack(2, 2, 3)
    pool = adaconv.nn.DeformRoIPoolPack(2, 2, 4)
    model = nn.ModuleList([pool, v1, v2, block().requires_grad_(False)])
    groups = torch.optim.SGD(parameter_groups(model, 2.0)).param_groups
    assert [(group["lr"], set(group["params"])) for group in groups] == [
        (2.0, {*v1.parameters(), v2.weight, v2.bias}),
        (0.2, set(v2.conv_offset.parameters())),
        (0.02, set(pool.parameters())),
    ]
    _, offsets = parameter_groups(model, 2.0, offset_multiplier=0.5)
    assert (offsets["lr"], len(offsets["params"])) == (1.0, 10)
