"""Our own files, and the refusal of bad ones."""

import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import adaconv
from tests.models.helpers import FAMILIES, disturb, small


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "rednet50_semantic_fpn"])
def test_one_file_rebuilds_the_model(name, path):
    model = disturb(small(name, in_chans=4)).to(memory_format=torch.channels_last).eval()
    metadata = {"classes": ["sky", "café", "道"]}
    adaconv.save_checkpoint(model, path, metadata=metadata)
    rebuilt, found = adaconv.load_model(path)
    assert found == metadata
    images = torch.rand(1, 4, 33, 40)
    with torch.no_grad():
        output = rebuilt.to(memory_format=torch.channels_last)(images)
        torch.testing.assert_close(output, model(images), rtol=0, atol=0)


@settings(max_examples=10)
@given(st.dictionaries(st.text(), st.lists(st.text() | st.floats(allow_nan=False) | st.none())))
def test_any_module_and_metadata_round_trip(path, metadata):
    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    adaconv.save_checkpoint(nn.DataParallel(source), path, metadata)
    assert adaconv.load_checkpoint(target, path) == metadata
    assert torch.equal(target.weight, source.weight.cpu())
    with pytest.raises(ValueError, match="does not name its model"):
        adaconv.load_model(path)


def test_weights_are_saved_even_if_the_options_cannot_be(path):
    model = adaconv.create_model("enet")
    model.recipe["arguments"]["head"] = nn.Identity()
    adaconv.save_checkpoint(model, path)
    other = adaconv.create_model("enet")
    adaconv.load_checkpoint(other, path)
    assert torch.equal(other[-1].weight, model[-1].weight)


def test_boxes_are_not_rescaled(path):
    adaconv.save_checkpoint(adaconv.create_model("box_enet", input_size=(64, 96)), path)
    with pytest.raises(ValueError, match="another input_size"):
        adaconv.load_checkpoint(adaconv.create_model("box_enet"), path)


def test_every_misfit_is_listed_and_nothing_is_loaded(path):
    model = adaconv.create_model("enet")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    state = adaconv.create_model("enet", 5).state_dict() | {"stray": torch.ones(1)}
    del state["0.conv.weight"], state["0.bn.bias"]
    torch.save(state, path)
    with pytest.raises(ValueError, match="do not fit") as error:
        adaconv.load_checkpoint(model, path)
    assert str(error.value).splitlines()[1:] == [
        "  missing: 0.conv.weight; 0.bn.bias",
        "  extra: stray",
        "  misshapen: 28.weight is (16, 5, 2, 2), not (16, 20, 2, 2); 28.bias is (5,), not (20,)",
    ]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_code_in_a_file_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = nn.Linear(1, 1)
    torch.save({"state_dict": model.state_dict(), "meta": MakesFolder()}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match="could run code"):
        adaconv.load_checkpoint(model, tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("write", [torch.save, save_file])
@pytest.mark.parametrize("kept", [0, 5, 60, -1])
def test_a_cut_file_is_named(write, kept, path):
    model = nn.Linear(4, 4)
    write(model.state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=path.name):
        adaconv.load_checkpoint(model, path)


def test_a_file_without_weights_is_named(path):
    torch.save({"epoch": 3}, path)
    with pytest.raises(ValueError, match="holds no state dict"):
        adaconv.load_checkpoint(nn.Linear(1, 1), path)


def test_a_newer_format_is_refused(path):
    model = nn.Linear(1, 1)
    save_file(model.state_dict(), path, {"adaconv": json.dumps({"format_version": 2})})
    with pytest.raises(ValueError, match="format version 2"):
        adaconv.load_checkpoint(model, path)


def test_a_header_cannot_ask_for_a_download(path):
    model = adaconv.create_model("enet")
    model.recipe["arguments"]["pretrained"] = True
    adaconv.save_checkpoint(model, path)
    assert torch.equal(adaconv.load_model(path)[0][-1].weight, model[-1].weight)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    adaconv.save_checkpoint(nn.Linear(1, 1), path)
    before = path.read_bytes()

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        adaconv.save_checkpoint(nn.Linear(2, 2), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
