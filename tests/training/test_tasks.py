"""Scores against hand-worked cases and scikit-learn, and augmentation of labels."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torchvision import tv_tensors

from adaconv import create_model
from adaconv.data.dataset import IGNORED
from adaconv.data.layouts import read_catalog
from adaconv.data.transforms import CropAtObject, Preprocessing
from adaconv.nn import BoxConv2d
from adaconv.training.card import Card
from adaconv.training.recipes import Recipe, make_optimizer, rate_factors
from adaconv.training.tasks import Detection, Segmentation, _dice_loss
from adaconv.training.train import check_data, prepare
from tests import datasets


def card(task, classes, reserved=0):
    return Card(task, list(classes), Preprocessing([0] * 3, [1] * 3), reserved)


def score_masks(task, predicted, labelled):
    logits = F.one_hot(torch.tensor([[predicted]]), task.card.outputs).permute(0, 3, 1, 2)
    task.update(lambda maps: maps, logits.float(), torch.tensor([[labelled]]))
    return task.finish()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(IGNORED, 3)), max_size=30))
def test_segmentation_scores_match_scikit_learn(pairs):
    pairs = [(0, 1), *pairs]
    scores = score_masks(Segmentation(card("segmentation", "abcde")), *zip(*pairs, strict=True))
    found, truth = zip(*(pair for pair in pairs if pair[1] != IGNORED), strict=True)
    recall = metrics.recall_score(truth, found, labels=sorted(set(truth)), average="macro")
    assert scores["miou"] == pytest.approx(metrics.jaccard_score(truth, found, average="macro"))
    assert scores["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(truth, found))
    assert scores["mean_accuracy"] == pytest.approx(recall)
    assert scores["iou"]["e"] is None


def test_predicting_void_is_a_miss():
    scores = score_masks(Segmentation(card("segmentation", "ab", 1)), [0, 1, 2], [1, 1, 2])
    assert (scores["iou"], scores["miou"]) == ({"a": 0.5, "b": 1}, 0.75)


def test_multi_scale_sees_six_sizes_twice_and_mirrors_back():
    widths, image = [], torch.zeros(2, 32, 80)
    image[0, :, :20], image[1, :, 20:] = 1, 1
    task = Segmentation(card("segmentation", "ab"), multi_scale=True)
    mask = task.predict(lambda maps: widths.append(maps.shape[3]) or maps, image, (32, 80))
    assert widths == [width for width in (32, 64, 80, 96, 112, 144) for _ in range(2)]
    assert torch.equal(mask, image.argmax(0))


def test_a_batch_with_no_labelled_pixel_has_no_loss():
    task, mask = Segmentation(card("segmentation", "ab")), torch.full((1, 3, 3), IGNORED)
    assert task.loss(lambda maps: maps, torch.randn(1, 2, 3, 3), mask) == 0


def test_detection_scores_ignore_crowds():
    labels = torch.tensor([1, 1])
    boxes = torch.tensor([[0.0, 0, 100, 100], [200, 0, 300, 100]])
    target = {"boxes": boxes, "labels": labels, "iscrowd": torch.tensor([0, 1])}
    # An IoU of 0.72 passes five of the ten thresholds.
    found = {
        "boxes": torch.tensor([[0.0, 0, 100, 72]]),
        "labels": labels[:1],
        "scores": torch.ones(1),
    }
    task = Detection(card("detection", "a", 1))
    task.update(lambda images: [found], [None], [target])
    assert task.finish() == pytest.approx({"map": 0.5, "map50": 1})


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_augmentation_moves_the_target_with_the_image(tmp_path, task):
    root = datasets.voc(tmp_path) if task == "detection" else datasets.mask_folders(tmp_path)
    catalog = read_catalog(root, task, ["depth"])
    _, training, _ = prepare(catalog, task, check_data(catalog, task), Recipe(1, 1, 0, size=48))
    for _ in range(8):
        image, target = training[0]
        green = image[1] - image[0] > (0.5 if task == "detection" else 1.5)
        if task == "detection":
            x1, y1, x2, y2 = target["boxes"][0].int()
            assert green[y1:y2, x1:x2].sum() >= 0.95 * green.sum()
            assert green[y1:y2, x1:x2].float().mean() > 0.9
        else:
            assert (green == (target == 1)).float().mean() > 0.95
            assert (green == (image[3] < 0)).float().mean() > 0.95


@pytest.mark.parametrize("size", [8, 300])
def test_boxes_step_in_cells_whatever_their_units(size):
    layer = BoxConv2d(1, 1, size, 2 * size)
    before = layer.boxes().detach()
    layer.boxes().sum().backward()
    recipe = Recipe(1, 1, lr=1e-3, size=8, box_step=0.25)
    make_optimizer(layer, recipe, 1, rate_factors(layer, recipe)).step()
    torch.testing.assert_close(layer.boxes(), before - 0.25, atol=1e-3, rtol=0)


@given(st.integers(0, 1000), st.integers(8, 120))
def test_a_crop_holds_an_object_and_keeps_its_boxes_on_theirs(seed, side):
    torch.manual_seed(seed)
    corners = torch.tensor([[2.0, 3, 10, 9], [40, 20, 48, 28], [50, 30, 58, 38], [92, 52, 100, 60]])
    image = torch.zeros(4, 60, 100)
    for channel, (x1, y1, x2, y2) in zip(image, corners.int(), strict=True):
        channel[y1:y2, x1:x2] = 1
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(60, 100))
    target = {
        "boxes": boxes,
        "labels": torch.tensor([1, 1, 1, 2]),
        "iscrowd": torch.zeros(4).long(),
    }
    crop, cut = CropAtObject(side)(tv_tensors.Image(image), target)
    assert crop.shape[1:] == (min(side, 60), min(side, 100))
    seen = crop.sum((1, 2)) / image.sum((1, 2))
    assert seen.max() == 1
    assert torch.equal(cut["iscrowd"].bool(), seen < 0.5)
    for channel, (x1, y1, x2, y2) in zip(crop, cut["boxes"].int(), strict=True):
        assert channel[y1:y2, x1:x2].sum() == channel.sum() == (y2 - y1) * (x2 - x1)


def test_a_backbones_steps_follow_the_size_of_its_weights():
    model = create_model("deform_deeplab_resnet18", 2)
    recipe = Recipe(1, 1, lr=1e-3, size=8, backbone_step=4e-3)
    small, large = (block.conv1.weight for block in model.backbone.layer1)
    torch.nn.init.constant_(small, 1 / 32)
    torch.nn.init.constant_(large, 1 / 4)
    factors = rate_factors(model, recipe)
    assert (factors[small], factors[large]) == (1 / 8, 1)
    assert factors[model.head[0].weight] == 1
    assert factors[model.backbone.layer4[0].conv2.conv_offset.weight] == 1


def test_the_dice_loss_skips_unlabelled_pixels_and_absent_classes():
    labels = torch.tensor([0, 0, 1, -1]).repeat_interleave(2).expand(1, 200, 8)
    right = 50.0 * torch.nn.functional.one_hot(labels.abs(), 3).movedim(3, 1)
    assert _dice_loss(right, labels) == pytest.approx(0, abs=0.01)
    assert _dice_loss(right.roll(1, 1), labels) == pytest.approx(1)
    assert _dice_loss(right, torch.full_like(labels, -1)) == 0
