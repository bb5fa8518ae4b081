"""The authors' checkpoints, and their outputs."""

import numpy as np
import pytest
import timm
import torch

import adaconv
from tests.models.helpers import fill, original
from tests.support import vector_names


def save(content, tmp_path, **options):
    torch.save(content, tmp_path / "original.pth", **options)
    return tmp_path / "original.pth"


@pytest.mark.parametrize("name", vector_names("models"))
def test_reproduces_the_original(name, tmp_path):
    case, state, expected = original(name)
    _, channels, *size = case["input_shape"]
    model = adaconv.create_model(name, expected.shape[1], channels, size).eval()
    assert sum(parameter.numel() for parameter in model.parameters()) == case["params"]
    adaconv.load_checkpoint(model, save({"state_dict": state, "meta": {"epoch": 3}}, tmp_path))
    with torch.no_grad():
        output = model(fill("input", case["input_shape"]))
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-5 * expected.abs().max())


@pytest.fixture(scope="module")
def rednet_state():
    return original("rednet26")[1]


@pytest.mark.parametrize("parallel", ["", "module."])
@pytest.mark.parametrize("backbone", ["", "backbone."])
def test_prefixes_are_optional(rednet_state, parallel, backbone, tmp_path):
    state = {parallel + key.replace("backbone.", backbone): v for key, v in rednet_state.items()}
    model = adaconv.create_model("rednet26")
    adaconv.load_checkpoint(model, save(state, tmp_path))
    torch.testing.assert_close(model.state_dict(), rednet_state, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before_torch_1.6"])
def test_numpy_values_in_the_metadata(zipped, tmp_path):
    state = original("enet")[1]
    meta = {"miou": np.float64(0.5), "ious": np.arange(3.0), "name": np.str_("a"), "n": np.int64(1)}
    path = save(
        {"state_dict": state, "meta": meta}, tmp_path, _use_new_zipfile_serialization=zipped
    )
    if not zipped:
        path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    model = adaconv.create_model("enet", 3)
    assert adaconv.load_checkpoint(model, path) == {}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_stem_takes_the_files_kernel_size(tmp_path):
    source = adaconv.create_model("rednet26", stem_kernel_size=7).eval()
    path = save(source.state_dict(), tmp_path)
    other = adaconv.create_model("rednet26", 5)
    with pytest.raises(ValueError, match=r"head\.fc"):
        adaconv.load_checkpoint(other, path)
    assert other.backbone.stem[1].kernel_size == (3, 3)

    model = adaconv.create_model("rednet26").eval()
    adaconv.load_checkpoint(model, path)
    adaconv.save_checkpoint(model, tmp_path / "ours.safetensors")
    rebuilt, _ = adaconv.load_model(tmp_path / "ours.safetensors")
    images = torch.randn(1, 3, 20, 20)
    assert torch.equal(model(images), source(images))
    assert torch.equal(rebuilt(images), source(images))


def test_a_classifier_loads_into_timms_feature_extractor(rednet_state, tmp_path):
    features = timm.create_model("rednet26", features_only=True)
    adaconv.load_checkpoint(features, save(rednet_state, tmp_path))
    for key, value in features.state_dict().items():
        assert torch.equal(value, rednet_state[f"backbone.{key}"])
