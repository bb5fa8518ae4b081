import pytest
import torch
import torchvision
from torch.nn import functional as F

from adaconv import nn
from adaconv.functional import deform_aggregate2d, deform_psroi_pool, deform_roi_pool
from adaconv.nn.deform_conv import respell_offset_keys

ROIS = torch.tensor([[0, 1.0, 0.5, 6, 4], [1, 0, 2, 3.5, 5]])


def randomise(layer):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def linear(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def conv(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


OFFSET_FC = (
    linear("offset_fc.0", 5, 24) | linear("offset_fc.2", 5, 5) | linear("offset_fc.4", 12, 5)
)
CENTRE = {"center_feature_scale_proj_weight": (2, 8), "center_feature_scale_proj_bias": (2,)}
ORIGINAL_KEYS = {
    "v1": (
        lambda: nn.DeformConv2dPack(4, 6, 3, deform_groups=2),
        {"weight": (6, 4, 3, 3)} | conv("conv_offset", 36, 4, 3, 3),
    ),
    "v2": (
        lambda: nn.ModulatedDeformConv2dPack(4, 6, 3, groups=2),
        {"weight": (6, 2, 3, 3), "bias": (6,)} | conv("conv_offset", 27, 4, 3, 3),
    ),
    "roi": (lambda: nn.DeformRoIPoolPack((2, 3), 4, 5), OFFSET_FC),
    "modulated roi": (
        lambda: nn.ModulatedDeformRoIPoolPack((2, 3), 4, 5),
        OFFSET_FC | linear("mask_fc.0", 5, 24) | linear("mask_fc.2", 6, 5),
    ),
    "v3": (
        lambda: nn.DCNv3(8, group=2, dw_kernel_size=5, center_feature_scale=True),
        conv("dw_conv.0", 8, 1, 5, 5)
        | conv("dw_conv.1.1", 8)
        | linear("offset", 36, 8)
        | linear("mask", 18, 8)
        | linear("input_proj", 8, 8)
        | linear("output_proj", 8, 8)
        | CENTRE,
    ),
    "v4": (
        lambda: nn.DCNv4(8, group=2, dw_kernel_size=3, output_bias=False),
        conv("offset_mask_dw", 8, 1, 3, 3)
        | linear("offset_mask", 56, 8)
        | linear("value_proj", 8, 8)
        | {"output_proj.weight": (8, 8)},
    ),
    "bare v4": (
        lambda: nn.DCNv4(8, group=2, remove_center=True, without_pointwise=True),
        linear("offset_mask", 48, 8),
    ),
}


@pytest.mark.parametrize("name", ORIGINAL_KEYS)
def test_state_dicts_are_the_originals(name):
    build, shapes = ORIGINAL_KEYS[name]
    assert {key: value.shape for key, value in build().state_dict().items()} == shapes


def test_old_mmcv_keys_are_respelled():
    model = torch.nn.ModuleDict({"conv2": randomise(nn.DeformConv2dPack(2, 2, 3))})
    state = model.state_dict()
    old = {key.replace(".conv_offset", "_offset"): value for key, value in state.items()}
    assert "conv2_offset.bias" in old
    torch.testing.assert_close(respell_offset_keys(model, old), dict(state))


def test_deform_conv_equals_torchvisions_layer():
    theirs = torchvision.ops.DeformConv2d(4, 6, (3, 2), 2, 1, groups=2)
    ours = nn.DeformConv2d(4, 6, (3, 2), 2, 1, groups=2)
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(2, 4, 5, 6), torch.randn(2, 12, 3, 4), torch.rand(2, 6, 3, 4)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize(
    ("kind", "factor"), [(nn.DeformConv2dPack, 1), (nn.ModulatedDeformConv2dPack, 0.5)]
)
def test_a_new_pack_is_a_convolution_even_on_a_map_smaller_than_its_kernel(kind, factor):
    layer, input = kind(4, 6, 3, padding=1), torch.randn(2, 4, 1, 2)
    torch.testing.assert_close(layer(input), factor * F.conv2d(input, layer.weight, padding=1))


def test_the_modulated_pack_splits_offsets_first():
    layer = randomise(nn.ModulatedDeformConv2dPack(4, 6, 3, 2, 2, 2, deform_groups=2))
    input = torch.randn(2, 4, 5, 6)
    values = layer.conv_offset(input)
    expected = torchvision.ops.deform_conv2d(
        input, values[:, :36], layer.weight, layer.bias, 2, 2, 2, values[:, 36:].sigmoid()
    )
    torch.testing.assert_close(layer(input), expected)
    assert layer.predict(input)[0]._is_view()


def test_roi_packs_pool_predict_and_pool_again():
    layer, input = nn.ModulatedDeformRoIPoolPack((2, 3), 4, 5, 0.5, 2), torch.randn(2, 4, 6, 7)
    rigid = torchvision.ops.roi_align(input, ROIS, (2, 3), 0.5, 2, aligned=True)
    torch.testing.assert_close(layer(input, ROIS), rigid / 2)
    offset = randomise(layer).offset_fc(rigid.flatten(1)).view(2, 2, 2, 3)
    mask = layer.mask_fc[:3](rigid.flatten(1)).sigmoid().view(2, 1, 2, 3)
    expected = deform_roi_pool(input, ROIS, offset, (2, 3), 0.5, 2) * mask
    torch.testing.assert_close(layer(input, ROIS), expected)


@pytest.mark.parametrize("feature_channels", [None, 5])
def test_position_sensitive_pack_gives_each_class_its_offsets(feature_channels):
    sizes = 0.5, 3, 2, 4, 2, 2
    layer = nn.DeformPSRoIPoolPack(*sizes, offset_classes=3, feature_channels=feature_channels)
    scores = torch.randn(2, 12, 6, 7)
    features = torch.randn(2, 5, 6, 7) if feature_channels else None
    rigid = nn.DeformPSRoIPool(*sizes)(scores, ROIS)
    torch.testing.assert_close(layer(scores, ROIS, features), rigid)
    randomise(layer)
    if feature_channels:
        offset = deform_psroi_pool(layer.conv_offset(features), ROIS, None, 0.5, 6, 2, 2, 0, 2)
    else:
        offset = layer.offset_fc(rigid.flatten(1)).view(2, 6, 2, 2)
    expected = deform_psroi_pool(scores, ROIS, offset, *sizes)
    torch.testing.assert_close(layer(scores, ROIS, features), expected)


def blend(layer, output, value, source):
    weight, bias = layer.center_feature_scale_proj_weight, layer.center_feature_scale_proj_bias
    share = F.linear(source, weight, bias).sigmoid().repeat_interleave(4, -1)
    return layer.output_proj((1 - share) * output + share * value)


def test_dcnv3_follows_its_definition():
    layer = randomise(nn.DCNv3(8, group=2, offset_scale=2, center_feature_scale=True))
    input = torch.randn(2, 4, 5, 8)
    side = layer.dw_conv[0](input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    side, value = F.gelu(layer.dw_conv[1][1](side)), layer.input_proj(input)
    mask = layer.mask(side).view(2, 4, 5, 2, 9).softmax(-1).flatten(3)
    output = deform_aggregate2d(value, layer.offset(side), mask, 3, 1, 1, 1, 2, 2)
    torch.testing.assert_close(layer(input), blend(layer, output, value, side))


@pytest.mark.parametrize("taps", [list(range(9)), [0, 1, 2, 3, 5, 6, 7, 8]])
def test_dcnv4_follows_its_definition(taps):
    count = len(taps)
    layer = randomise(nn.DCNv4(8, group=2, center_feature_scale=True, remove_center=count == 8))
    input = torch.randn(2, 4, 5, 8)
    groups = layer.offset_mask(input)[..., : 6 * count].reshape(2, 4, 5, 2, 3 * count)
    offset, mask = torch.zeros(2, 4, 5, 2, 9, 2), torch.zeros(2, 4, 5, 2, 9)
    offset[..., taps, :] = groups[..., : 2 * count].unflatten(-1, (count, 2))
    mask[..., taps] = groups[..., 2 * count :]
    value = layer.value_proj(input)
    output = deform_aggregate2d(value, offset.flatten(3), mask.flatten(3), 3, 1, 1, 1, 2)
    expected = blend(layer, output, value, output).flatten(1, 2)
    torch.testing.assert_close(layer(input.flatten(1, 2), (4, 5)), expected)
    with pytest.raises(ValueError, match="20 tokens"):
        layer(input.flatten(1, 2))


def test_a_strided_dcn_samples_the_dense_output():
    input = torch.randn(2, 5, 5, 8)
    for kind, maps in (nn.DCNv3, input), (nn.DCNv4, input.flatten(1, 2)):
        dense, strided = (kind(8, stride=s, group=2, center_feature_scale=True) for s in (1, 2))
        strided.load_state_dict(randomise(dense).state_dict())
        expected = dense(maps).view(2, 5, 5, 8)[:, ::2, ::2]
        torch.testing.assert_close(strided(maps).view(2, 3, 3, 8), expected)


def test_a_dcn_kernel_must_be_centred():
    with pytest.raises(ValueError, match=r"pad must be .* \(2, 2\)"):
        nn.DCNv3(kernel_size=5)
