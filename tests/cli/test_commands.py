"""Each command, end to end on tiny data."""

import json
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from adaconv.data.files import read_image
from adaconv.models import create_model, load_model
from adaconv.training import export
from adaconv.training.card import load
from tests import datasets

SCORES = {
    "classification": ["accuracy"],
    "segmentation": ["miou", "pixel_accuracy", "mean_accuracy"],
    "rgbd": ["miou"],
    "detection": ["map", "map50"],
}
FIGURES = {
    "classification": ["involution_kernels"],
    "segmentation": ["boxes"],
    "rgbd": ["shape_responses"],
    "detection": ["roi_bins", "sampling_points"],
}


def an_image(data):
    return next(path for path in data.rglob("val0.png") if path.parts[-3] not in ("masks", "depth"))


def predictions(adaconv, out, *arguments):
    adaconv("predict", *arguments, "--out", out)
    return json.loads((out / "predictions.json").read_text())


@pytest.mark.parametrize("task", SCORES)
def test_eval_repeats_the_best_epoch(adaconv, trained, task):
    checkpoint, data = trained(task)
    scores, saved = (
        json.loads(adaconv("eval", checkpoint, data, "--json")),
        load_model(checkpoint)[1],
    )
    assert scores["images"] == 3
    for name in SCORES[task]:
        assert 0 <= scores[name] == pytest.approx(saved[name])
    assert f"{saved['epoch']},{saved['loss']}" in checkpoint.with_name("metrics.csv").read_text()
    assert Image.open(checkpoint.with_name("curves.png")).width > 0


def test_eval_prints_each_class_at_many_scales(adaconv, trained):
    text = adaconv("eval", *trained("segmentation"), "--multi-scale")
    assert re.search(r"miou +0\.\d+.*'ground' +0\.\d+.*'red'", text, re.DOTALL)


def test_a_detector_scores_the_same_on_coco(adaconv, trained, tmp_path):
    checkpoint, data = trained("detection")
    expected = adaconv("eval", checkpoint, data, "--json")
    assert json.loads(expected)["map50"] > 0
    assert adaconv("eval", checkpoint, datasets.coco(tmp_path), "--json") == expected


def test_predicted_labels_have_the_evaluated_accuracy(adaconv, trained, tmp_path):
    checkpoint, data = trained("classification")
    rows = predictions(adaconv, tmp_path, checkpoint, data / "val")
    accuracy = np.mean([row["label"] in row["image"][-15:] for row in rows])
    scores = json.loads(adaconv("eval", checkpoint, data / "val", "--json"))
    assert scores == {"accuracy": pytest.approx(accuracy), "images": 3}
    assert (tmp_path / "overlays/red/val1.jpg").exists()


@pytest.mark.parametrize("task", ["segmentation", "rgbd"])
def test_predicted_masks_score_as_perfect_labels(adaconv, trained, tmp_path, task):
    checkpoint, data = trained(task)
    predictions(adaconv, tmp_path / "out", checkpoint, data / "images")
    copy = shutil.copytree(data, tmp_path / "copy")
    shutil.copytree(tmp_path / "out/masks", copy / "masks", dirs_exist_ok=True)
    assert json.loads(adaconv("eval", checkpoint, copy, "--json"))["miou"] == 1


def test_predicted_boxes_lie_in_the_stored_image(adaconv, trained, tmp_path):
    checkpoint, data = trained("detection")
    twice = [an_image(data)] * 2
    objects = predictions(adaconv, tmp_path, checkpoint, *twice, "--threshold", 0)[0]["objects"]
    assert objects
    assert all(o["label"] in datasets.COLOURS and max(o["box"]) <= 44 for o in objects)
    assert sorted(path.stem for path in (tmp_path / "overlays").iterdir()) == ["val0", "val0-2"]


def test_predict_never_replaces_labels(adaconv, trained):
    checkpoint, data = trained("segmentation")
    assert "not predictions" in adaconv.fails("predict", checkpoint, data / "images", "--out", data)


def test_depth_from_elsewhere(adaconv, trained, tmp_path):
    checkpoint, data = trained("rgbd")
    arguments = "predict", checkpoint, shutil.copy(an_image(data), tmp_path), "--out", tmp_path
    assert "--depth" in adaconv.fails(*arguments)
    for depth in ("depth/val", "depth/val/val0.png"):
        assert "1 overlays" in adaconv(*arguments, "--depth", data / depth)


@pytest.mark.parametrize("task", FIGURES)
def test_inspect(adaconv, trained, tmp_path, task):
    checkpoint, data = trained(task)
    adaconv("inspect", checkpoint, an_image(data), "--out", tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == FIGURES[task]
    assert all(np.std(Image.open(path)) > 10 for path in tmp_path.iterdir())


@pytest.mark.parametrize("task", ["rgbd", "detection"])
def test_export(adaconv, trained, task):
    checkpoint, _ = trained(task)
    adaconv("export", checkpoint)
    session = onnxruntime.InferenceSession(checkpoint.with_suffix(".onnx"))
    model, card = load(checkpoint)
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["card"])["classes"] == card.classes
    )
    images = torch.rand(1, 3, *card.shape) if task == "detection" else torch.randn(3, 4, 21, 50)
    found = torch.tensor(session.run(None, {"images": images.numpy()})[-1])
    expected = model(images)[0]["scores"][:3] if task == "detection" else model(images)
    torch.testing.assert_close(found[:3], expected, atol=1e-4, rtol=1e-4)


def test_an_export_that_disagrees_is_not_written(adaconv, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "fuse", lambda model: torch.nn.Conv2d(3, 3, 1).eval())
    message = adaconv.fails("export", trained("segmentation")[0], "--out", tmp_path / "a.onnx")
    assert "differs from PyTorch" in message
    assert not list(tmp_path.iterdir())


def save_as_authors(model, path):
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": state, "meta": {"score": np.float64(1)}}, path)
    return path


def test_the_authors_classifier_gets_its_own_preprocessing(adaconv, tmp_path):
    model, data = create_model("rednet26", 2).eval(), datasets.class_folders(tmp_path / "data")
    torch.nn.init.normal_(model.head.fc.weight, std=0.2)
    checkpoint = save_as_authors(model, tmp_path / "rednet.pth")
    assert "--model" in adaconv.fails("eval", checkpoint, data)
    assert "accuracy" in adaconv("eval", checkpoint, data, "--model", "rednet26")

    resized = torch.nn.functional.interpolate(
        read_image(an_image(data))[None].float(), (256, 352), mode="bilinear"
    )
    mean, std = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])[..., None, None]
    score, label = model((resized[..., 16:240, 64:288] - mean) / std)[0].softmax(0).max(0)
    [row] = predictions(adaconv, tmp_path, checkpoint, an_image(data), "--model", "rednet26")
    assert (row["label"], row["score"]) == (
        str(label.item()),
        pytest.approx(score.item(), abs=1e-3),
    )


@pytest.mark.parametrize(("channel", "value"), [(0, 255), (1, 0)])
def test_the_authors_void_channel_is_no_class(adaconv, tmp_path, channel, value):
    model, data = create_model("enet", 4), datasets.mask_folders(tmp_path / "data")
    model[-1].bias.data[channel] = 1e6
    checkpoint = save_as_authors(model, tmp_path / "enet.pth")
    [row] = predictions(adaconv, tmp_path, checkpoint, an_image(data), "--model", "enet")
    assert np.unique(Image.open(row["mask"])).tolist() == [value]
    scores = json.loads(adaconv("eval", checkpoint, data, "--model", "enet", "--json"))
    assert (scores["iou"]["ground"] > 0.5) == bool(channel)


def test_the_authors_rgbd_model_sees_stored_values(tmp_path):
    name = "shapeconv_deeplabv3plus_resnet18"
    _, card = load(save_as_authors(create_model(name, 13, 6), tmp_path / "a.pth"), name)
    image = torch.rand(6, 5, 7) * 255
    assert (len(card.classes), card.preprocessing.geometry) == (13, ("hha",))
    assert torch.equal(card.preprocessing(image), image)


def test_demo(adaconv, tmp_path):
    data = datasets.class_folders(tmp_path / "data")
    text = adaconv("demo", "--data", data, "--epochs", 15, "--out", tmp_path / "a.png")
    for layer in ("Box", "Deformable", "Involution", "ShapeConv"):
        assert re.search(rf"{layer} +100\.0% .* ms .* ms .*\dx", text)
    assert np.std(Image.open(tmp_path / "a.png")) > 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rednet25"], "Did you mean .*rednet26"),
        (["box_enet"], "needs images/, masks/ and classes.txt"),
        (["deform_rfcn_resnet18"], "needs Pascal VOC"),
        (["rednet26", "--option", "depth=3"], "no option depth"),
        (["rednet26", "--inputs", "rgbd"], "only a segmenter"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(adaconv, tmp_path, arguments, message):
    data = datasets.class_folders(tmp_path / "data")
    error = adaconv.fails("train", *arguments, data, "--out", tmp_path / "run")
    assert re.fullmatch(f"error: .*{message}.*", error)
    assert not (tmp_path / "run").exists()


def test_names_cannot_steer_the_terminal(adaconv, tmp_path):
    assert r"\x1b[2J" in adaconv.fails("train", "enet", "\x1b[2J", "--out", tmp_path)


def test_a_missing_extra_gets_the_install_command(adaconv, monkeypatch):
    monkeypatch.delitem(sys.modules, "adaconv.training.export")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert re.search(r'onnxruntime.*pip install "\.\[all\]"', adaconv.fails("export", "a"))
