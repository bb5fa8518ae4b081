"""What the networks do with images: sizes, layout, precision, fusing and export."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import MultiScaleRoIAlign

import adaconv
from adaconv.models import model_info
from adaconv.runtime.tensors import is_channels_last
from tests.models.helpers import FAMILIES, disturb, is_detector, shallow, small

DENSE = [name for name in FAMILIES if not is_detector(name)]
DETECTORS = [name for name in FAMILIES if is_detector(name)]


@cache
def ready(name):
    torch.manual_seed(0)
    return disturb(shallow(small(name))).to(memory_format=torch.channels_last).eval()


@pytest.mark.parametrize("name", DENSE)
@settings(max_examples=4)
@given(height=st.integers(1, 50), width=st.integers(1, 50))
@example(height=33, width=47)
def test_any_image_size(name, height, width):
    with torch.no_grad():
        logits = ready(name)(torch.randn(2, 3, height, width))
    size = () if model_info(name).task == "classification" else (height, width)
    assert logits.shape == (2, 3, *size)
    assert logits.isfinite().all()


@pytest.mark.parametrize("output_stride", [8, 16])
def test_aligned_maps_stay_in_place(output_stride):
    name = "shapeconv_deeplabv3plus_resnet18"
    stretched = disturb(small(name, output_stride=output_stride)).eval()
    aligned = small(name, output_stride=output_stride, aligned=True).eval()
    aligned.load_state_dict(stretched.state_dict())
    images = torch.randn(1, 3, 33, 49)
    torch.testing.assert_close(aligned(images), stretched(images))

    # Cells that hold their own column give every pixel its column, up to the last cell's.
    columns = torch.arange(0.0, 46, 4).expand(1, 3, 8, 12)
    aligned[2].register_forward_hook(lambda *_: columns)
    expected = torch.arange(46.0).clamp(max=44).expand(1, 3, 30, 46)
    torch.testing.assert_close(aligned(images[..., :30, :46]), expected)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("name", DETECTORS)
def test_detectors_follow_torchvision_under_autocast(name, plain):
    model = shallow(small(name, plain=plain, box_score_thresh=0.0))
    images = [torch.rand(3, 37, 50), torch.rand(3, 45, 41)]
    targets = [
        {"boxes": torch.tensor([[3.0, 4, 30, 28]]), "labels": torch.tensor([2])},
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)},
    ]
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(images, targets)
        with torch.no_grad():
            detections = model.eval()(images)
    assert len(losses) == 4
    sum(losses.values()).backward()
    # An unused parameter would stop DistributedDataParallel.
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    for image, found in zip(images, detections, strict=True):
        assert found["boxes"].dtype == found["scores"].dtype == torch.float32
        assert set(found["labels"].tolist()) == {1, 2}
        assert (found["boxes"][:, 3] <= image.shape[1] + 1e-3).all()


def test_the_pyramid_pooler_picks_torchvisions_levels():
    features = {str(n): torch.full((1, 256, 256 >> n, 256 >> n), float(n)) for n in range(4)}
    sides = torch.tensor([4.0, 111, 113, 223, 225, 447, 449, 1000])
    arguments = features, [sides[:, None] * torch.tensor([0, 0, 1, 1])], [(1024, 1024)]
    expected = MultiScaleRoIAlign(list(features), 7, 2)(*arguments)
    pooler = ready("rednet50_faster_rcnn").roi_heads.box_roi_pool
    torch.testing.assert_close(pooler(*arguments), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_maps_stay_channels_last(name):
    model, strays = ready(name), set()

    def check(layer, inputs):
        maps = inputs[0]
        if maps.shape[1] > 3 and maps.shape[3] > 1 and not is_channels_last(maps):
            strays.add(layer)

    readers = (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.PReLU, adaconv.nn.base.Layer)
    layers = [layer for layer in model.modules() if isinstance(layer, readers)]
    hooks = [layer.register_forward_pre_hook(check) for layer in layers]
    with torch.no_grad():
        model(torch.rand(2, 3, 61, 70).to(memory_format=torch.channels_last))
    for hook in hooks:
        hook.remove()
    assert not strays


@pytest.mark.parametrize("name", FAMILIES)
def test_fuse_keeps_the_output(name):
    model, images = ready(name), torch.rand(1, 3, 40, 50)
    fused = adaconv.fuse(model)
    with torch.no_grad():
        torch.testing.assert_close(fused(images), model(images), rtol=1e-4, atol=1e-4)

    # A norm stays only where no convolution feeds it.
    unfoldable = (adaconv.nn.Involution2d, adaconv.nn.BoxConv2d)
    expected = sum(isinstance(layer, unfoldable) for layer in fused.modules())
    expected += {"box_enet": 1, "box_erfnet": 3}.get(name, 0)
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules()) <= expected


@pytest.mark.parametrize("name", ["enet", "deform_rfcn_resnet18"])
def test_onnx(name, tmp_path):
    """Unpooling and the detectors' selection of boxes are what the operators' tests lack."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model = ready(name)
    torch.onnx.export(adaconv.fuse(model), (torch.rand(1, 3, 37, 45),), tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    images = torch.rand(1, 3, 37, 45)
    outputs = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    with torch.no_grad():
        expected = list(model(images)[0].values()) if is_detector(name) else [model(images)]
    assert expected[0].numel()
    torch.testing.assert_close(list(map(torch.as_tensor, outputs)), expected, rtol=1e-4, atol=1e-4)
