"""Starting a backbone from ImageNet weights."""

import pytest
import timm
import torch
import torchvision

import adaconv
from tests.models.helpers import disturb, small


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("imagenet") / "resnet18.pth"
    model = torchvision.models.resnet18().eval()
    torch.save(model.state_dict(), path)
    return model, path


def test_hub_weights_give_timms_classifier():
    try:
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    model = adaconv.create_model("deform_resnet18", pretrained=True).eval()
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model(images), expected(images), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("deform_resnet18", ""),
        ("deform_deeplab_resnet18", "backbone"),
        ("deform_rfcn_resnet18", "backbone.body"),
        ("shapeconv_deeplabv3plus_resnet18", "backbone"),
    ],
)
def test_a_file_fills_the_backbone_and_repeats_the_stem(resnet, name, backbone):
    source, path = resnet
    state = small(name, in_chans=7, pretrained=path).get_submodule(backbone).state_dict()
    for key, value in source.state_dict().items():
        if key == "conv1.weight":
            value = torch.cat([value, value, value[:, :1]], dim=1)
        assert key.startswith("fc.") or torch.equal(state[key], value)


def test_a_grey_stem_sums_the_colours(resnet):
    source, path = resnet
    grey = torch.randn(1, 1, 32, 32)
    model = adaconv.create_model("deform_resnet18", in_chans=1, pretrained=path).eval()
    torch.testing.assert_close(model(grey), source(grey.expand(1, 3, 32, 32)))


def test_a_pretrained_detector_freezes_its_early_layers_and_norms(resnet, tmp_path):
    model = small("deform_rfcn_resnet18", pretrained=resnet[1])
    adaconv.save_checkpoint(model, tmp_path / "a")
    for detector in (model, adaconv.load_model(tmp_path / "a")[0].train()):
        body = detector.backbone.body
        assert detector.training
        assert not body.layer3[0].bn1.training
        frozen = [body.conv1, body.layer1[0].conv1, body.layer3[0].bn1]
        assert not any(layer.weight.requires_grad for layer in frozen)
        assert body.layer2[0].conv1.weight.requires_grad
    unfrozen = small("deform_rfcn_resnet18", pretrained=resnet[1], freeze=False)
    assert all(parameter.requires_grad for parameter in unfrozen.parameters())


@pytest.mark.parametrize("part", ["", "backbone"])
def test_a_rednet_file_starts_a_segmenter(part, tmp_path):
    source = disturb(adaconv.create_model("rednet50"))
    torch.save(source.get_submodule(part).state_dict(), tmp_path / "a")
    model = adaconv.create_model("rednet50_semantic_fpn", pretrained=tmp_path / "a")
    torch.testing.assert_close(model.backbone.body.state_dict(), source.backbone.state_dict())


def test_wrong_or_absent_weights_are_errors(resnet):
    with pytest.raises(ValueError, match=r"missing: .*layer1\.0\.conv3\.weight"):
        adaconv.create_model("deform_resnet50", pretrained=resnet[1])
    with pytest.raises(ValueError, match="no ImageNet backbone"):
        adaconv.create_model("enet", pretrained=resnet[1])
    with pytest.raises(ValueError, match="no weights for rednet26"):
        adaconv.create_model("rednet26", pretrained=True)
