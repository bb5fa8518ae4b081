"""Names, arguments, parameter counts and twins. Meta tensors keep these cheap."""

import subprocess
import sys

import pytest
import timm
import torch

import adaconv
from adaconv.nn import BoxResidualBlock, DeformConv2dPack, DeformPSRoIPoolPack

ADAPTIVE = (
    adaconv.nn.BoxConv2d,
    adaconv.nn.Involution2d,
    adaconv.nn.ShapeConv2d,
    DeformConv2dPack,
    DeformPSRoIPoolPack,
)


def on_meta(name, **options):
    with torch.device("meta"):
        return adaconv.create_model(name, **options)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("rednet26", {}, 9_233_166),
        ("rednet38", {}, 12_386_986),
        ("rednet50", {}, 15_540_806),
        ("rednet50", {"stem_kernel_size": 7}, 15_540_806 + 720),
        ("rednet101", {}, 25_652_950),
        ("rednet152", {}, 33_984_582),
        ("enet", {}, 364_047),
        ("box_enet", {}, 249_895),
        ("box_only_enet", {}, 131_551),
        ("erfnet", {}, 2_059_635),
        ("box_erfnet", {}, 1_042_131),
        ("deform_resnet50", {"plain": True}, 25_557_032),
        ("shapeconv_deeplabv3plus_resnet101", {}, 60_574_437),
        ("shapeconv_deeplabv3plus_resnet101", {"plain": True}, 59_358_600),
    ],
)
def test_parameter_count(name, options, expected):
    assert count(on_meta(name, **options)) == expected


@pytest.mark.parametrize(
    ("name", "options", "millions"),
    [
        ("rednet50_faster_rcnn", {"freeze": True}, 31.6),
        ("rednet50_faster_rcnn", {"freeze": True, "involution_neck": True}, 29.5),
        ("rednet50_semantic_fpn", {}, 18.5),
        ("rednet50_semantic_fpn", {"involution_neck": True}, 16.4),
    ],
)
def test_published_parameter_count(name, options, millions):
    assert count(on_meta(name, **options)) / 1e6 == pytest.approx(millions, abs=0.1)


@pytest.mark.parametrize("name", adaconv.list_models())
def test_only_the_twin_is_plain(name):
    def adapts(model):
        return any(isinstance(module, ADAPTIVE) for module in model.modules())

    assert adapts(on_meta(name)) == (name not in ("enet", "erfnet"))
    assert not adapts(on_meta(name, plain=True))


@pytest.mark.parametrize(
    ("name", "options", "layers", "offset_channels", "dilations"),
    [
        ("deform_resnet50", {}, 3, 18, (1, 1)),
        ("deform_resnet50", {"deform_stages": (2, 3, 4)}, 13, 18, (1, 1)),
        ("deform_deeplab_resnet101", {}, 3, 18, (2, 1)),
        ("deform_rfcn_resnet101", {}, 3, 72, (2, 2)),
    ],
)
def test_deformable_layers_are_the_papers(name, options, layers, offset_channels, dilations):
    found = [
        (layer.conv_offset.out_channels, (layer.dilation[0], layer.conv_offset.dilation[0]))
        for layer in on_meta(name, **options).modules()
        if isinstance(layer, DeformConv2dPack)
    ]
    assert found == [(offset_channels, dilations)] * layers


def test_list_models_filters():
    assert len(adaconv.list_models()) == 29
    assert adaconv.list_models("box_*") == ["box_enet", "box_only_enet", "box_erfnet"]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("rednet5", {}, ValueError, "Did you mean rednet50"),
        ("enet", {"num_classes": 0}, ValueError, "num_classes"),
        ("enet", {"in_chans": 16}, ValueError, "in_chans"),
        ("enet", {"width": 2}, TypeError, "no option width"),
        ("box_enet", {"input_size": (1, 2, 3)}, ValueError, "input_size"),
        ("rednet26", {"output_stride": 4}, ValueError, "output_stride"),
        ("deform_resnet18", {"deform_stages": (5,)}, ValueError, "deform_stages"),
        ("deform_resnet18", {"offset_groups": 3}, ValueError, "offset_groups"),
        ("deform_rfcn_resnet18", {"num_classes": 1}, ValueError, "num_classes"),
        ("deform_rfcn_resnet18", {"minsize": 9}, TypeError, "no option minsize"),
        ("rednet50_faster_rcnn", {"anchor_sizes": (8,)}, ValueError, "anchor_sizes"),
    ],
)
def test_bad_arguments_are_named(name, options, error, message):
    with pytest.raises(error, match=message):
        on_meta(name, **options)


@pytest.mark.parametrize("output_stride", [8, 32])
def test_timm_features(output_stride):
    model = timm.create_model("rednet26", features_only=True, output_stride=output_stride).eval()
    shapes = [maps.shape[1:] for maps in model(torch.randn(1, 3, 32, 64))]
    assert model.feature_info.reduction() == [min(2**n, output_stride) for n in range(1, 6)]
    described = zip(model.feature_info.channels(), model.feature_info.reduction(), strict=True)
    assert shapes == [(channels, 32 // step, 64 // step) for channels, step in described]


def test_timm_classifier():
    model = timm.create_model("rednet26", num_classes=0, in_chans=1).eval()
    images = torch.randn(1, 1, 32, 32)
    assert model(images).shape == (1, model.num_features)
    model.reset_classifier(4)
    assert model(images).shape == (1, 4)


def test_models_load_late_and_name_their_extra():
    script = """
import sys, adaconv
assert not {"timm", "torchvision", "safetensors"} & sys.modules.keys()
sys.modules["safetensors"] = None
try:
    adaconv.create_model
except ImportError as error:
    print(error)
del sys.modules["safetensors"]
import timm
print(timm.is_model("rednet50"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith("pip install '.[models]'\nTrue\n"), result.stderr


def test_box_block():
    block = BoxResidualBlock(16, 8, 8, num_filters=2).eval()
    assert count(block) - 2 * (8 + 16) == 16**2 // 2 + 4 * 16
    maps = torch.randn(2, 16, 5, 7)
    before = maps.clone()
    torch.testing.assert_close(block(maps), (before + block.main_branch(before)).relu())
    assert torch.equal(maps, before)
    with pytest.raises(ValueError, match="num_filters"):
        BoxResidualBlock(10, 8, 8)
