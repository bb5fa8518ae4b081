"""Each layout gives the right targets, and each fault is reported with its file."""

import numpy as np
import pytest
import torch
from PIL import Image

from adaconv.data.dataset import IGNORED, LabelledImages
from adaconv.data.files import DataError
from adaconv.data.layouts import read_catalog
from adaconv.training.train import check_data
from tests import datasets
from tests.datasets import save, voc_xml, write


def load(root, task, split="train", classes=None, **options):
    catalog = read_catalog(root, task, **options)
    labels = {name: index for index, name in enumerate(classes or catalog.classes)}
    data = LabelledImages(catalog, catalog.split(split), labels)
    return catalog, [data[index] for index in range(len(data))]


def test_class_folders(tmp_path):
    catalog, samples = load(datasets.class_folders(tmp_path), "classification", "val")
    assert catalog.classes == ["green", "red"]
    assert [label for _, label in samples] == [0, 0, 1]


def test_without_splits_every_fifth_image_is_held_out(tmp_path):
    root = datasets.class_folders(tmp_path) / "train"
    (root / "red").rename(root / "train")  # A class, as in the vehicle.
    catalog = read_catalog(root, "classification")
    assert catalog.classes == ["green", "train"]
    assert [sample.image.name for sample in catalog.split("val")] == ["train1.png"]
    assert len(catalog.split("train")) == 7


def test_mask_folders_with_depth_go_by_class_name(tmp_path):
    root, order = datasets.mask_folders(tmp_path), ["red", "ground", "green"]
    image, mask = load(root, "segmentation", classes=order, geometry=["depth"])[1][0]
    assert image[:, 15, 15].tolist() == [30, 200, 30, 1500]
    assert mask[[15, 0, -1], 15].tolist() == [2, 1, IGNORED]


def test_cityscapes(tmp_path):
    stem = "ulm/ulm_000000_000019"
    save(np.zeros((1, 4, 3), np.uint8), tmp_path / f"leftImg8bit/val/{stem}_leftImg8bit.png")
    save(np.array([[0, 7, 26, 33]], np.uint8), tmp_path / f"gtFine/val/{stem}_gtFine_labelIds.png")
    catalog, [(_, mask)] = load(tmp_path, "segmentation", "val")
    assert (len(catalog.classes), catalog.classes[13]) == (19, "car")
    assert mask.tolist() == [[IGNORED, 0, 13, 18]]


@pytest.mark.parametrize(("count", "first"), [(40, "wall"), (13, "bed")])
def test_nyudv2_shifts_labels_and_cuts_the_border(tmp_path, count, first):
    label = np.zeros((480, 640), np.uint8)
    label[45, 41], label[471, 601] = 1, count
    for kind in ("image", "hha"):
        save(np.zeros((480, 640, 3), np.uint8), tmp_path / kind / "000001.png")
    save(label, tmp_path / f"label{count}/000001.png")
    write("000001\r\n", tmp_path / "test.txt")
    catalog, [(image, mask)] = load(tmp_path, "segmentation", "val", geometry=["hha"])
    assert (len(catalog.classes), catalog.classes[0], image.shape) == (count, first, (6, 427, 561))
    assert [mask[0, 0], mask[0, 1], mask[-1, -1]] == [0, IGNORED, count - 1]


@pytest.mark.parametrize(
    "places", [(), ("images/{}", "annotations/{}.json"), ("{}", "{}/_annotations.coco.json")]
)
def test_coco_and_voc_agree(tmp_path, places):
    catalog, expected = load(datasets.voc(tmp_path / "voc"), "detection")
    found = load(datasets.coco(tmp_path / "coco", *places), "detection", classes=catalog.classes)[1]
    torch.testing.assert_close(found, expected)
    assert [len(target["boxes"]) for _, target in found] == [1] * 7 + [0]


def test_boxes_are_clipped_and_those_of_no_area_dropped(tmp_path):
    objects = [("red", (5, 5, 5, 5)), ("green", (-2, 3.5, 50, 9))]
    write(voc_xml(objects), datasets.voc(tmp_path) / "Annotations/train0.xml")
    target = load(tmp_path, "detection")[1][0][1]
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[0, 3.5, 44, 9]], [0])


def test_names_match_however_their_case_and_accents_were_saved(tmp_path):
    lists = datasets.voc(tmp_path) / "ImageSets/Main"
    (lists / "val.txt").rename(lists / "Val.TXT")
    write("green\nred\ncaf\u00e9\n", tmp_path / "Classes.TXT")
    write(voc_xml([("cafe\u0301", (1, 1, 5, 5))]), tmp_path / "Annotations/val0.xml")
    assert [target["labels"].item() for _, target in load(tmp_path, "detection", "val")[1]] == [
        2,
        1,
        0,
    ]


def truncate(path):
    path.write_bytes(path.read_bytes()[:200])


def remove(path):
    path.unlink()


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def pixels(value, shape):
    return lambda path: save(np.full(shape, value, np.uint8), path)


COCO_FILE = "annotations/instances_val2017.json"
TASKS = {"class_folders": "classification", "mask_folders": "segmentation"}


@pytest.mark.parametrize(
    ("layout", "file", "damage", "message"),
    [
        ("class_folders", "val/red/val1.png", truncate, "val1.png: .*truncated"),
        ("class_folders", "val/blue/a.png", pixels(0, (4, 4)), "a.png: class 'blue'"),
        ("mask_folders", "masks/val/val0.png", remove, "val0.png needs .*masks"),
        ("mask_folders", "images/val/val0.png", remove, "val0.png needs .*images"),
        ("mask_folders", "depth/val/val0.png", remove, "val0.png needs .*depth"),
        ("mask_folders", "images/val/val0.jpg", pixels(0, (32, 44)), "val0.jpg differ only"),
        ("mask_folders", "masks/val/val0.png", pixels(0, (44, 32)), "val0.png is for 32x44"),
        ("mask_folders", "masks/val/val0.png", pixels(3, (32, 44)), "val0.png: label 3 is out"),
        ("mask_folders", "classes.txt", replace("green", "red"), "classes.txt lists 'red' 2"),
        ("voc", "Annotations/val0.xml", remove, "val0.png needs .*Annotations"),
        ("voc", "JPEGImages/val0.png", remove, "val.txt needs a file named val0"),
        ("voc", "Annotations/val0.xml", replace("</object>", ""), "val0.xml: mismatched tag"),
        ("voc", "Annotations/val0.xml", replace("xmax", "right"), "val0.xml: found no .*xmax"),
        ("voc", "Annotations/val0.xml", replace("<xmin>", "<xmin>9"), "val0.xml: box .* inverted"),
        ("voc", "Annotations/val0.xml", replace(">44<", ">88<"), "val0.xml is for 88x32"),
        ("voc", "Annotations/val0.xml", replace("green", "Green"), "val0.xml: class 'Green'"),
        ("coco", "val2017/val0.png", remove, "val0.png is missing"),
        ("coco", COCO_FILE, replace('"red"', "null"), "val2017.json: .*None"),
        ("coco", COCO_FILE, replace("24, 20", "NaN, 20"), "val2017.json: box .*nan"),
        ("coco", COCO_FILE, truncate, "val2017.json: "),
        ("coco", COCO_FILE, replace('y_id": 3', 'y_id": 4'), "json: .*unknown category_id 4"),
    ],
)
def test_a_fault_names_its_file(tmp_path, layout, file, damage, message):
    damage(getattr(datasets, layout)(tmp_path) / file)
    task = TASKS.get(layout, "detection")
    with pytest.raises(DataError, match=message):
        check_data(read_catalog(tmp_path, task, ["depth"]), task)


def test_black_and_white_masks_are_not_taken_for_one_class(tmp_path):
    for path in (datasets.mask_folders(tmp_path) / "masks").rglob("*.png"):
        save(np.where(np.asarray(Image.open(path)), 255, 0).astype(np.uint8), path)
    with pytest.raises(DataError, match="255 means unlabelled"):
        check_data(read_catalog(tmp_path, "segmentation"), "segmentation")
