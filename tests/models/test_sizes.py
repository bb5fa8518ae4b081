"""The table of sizes in docs/models.md."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import adaconv
from tests.models.helpers import is_detector

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
ROWS = re.findall(
    r"^\| `(\w+)`( \+ neck)? \| (\d+)x(\d+) \| ([\d,]+) \| ([\d.]+) \|", PAGE.read_text(), re.M
)


def measure(name, height, width, **options):
    """Parameters, and billions of multiply-adds for one image."""
    with torch.device("meta"):
        model = adaconv.create_model(name, **options).eval().requires_grad_(False)
        images = torch.empty(1, model.recipe["arguments"]["in_chans"], height, width)
        with FlopCounterMode(display=False) as counter:
            if is_detector(name):
                run_detector(model, images)
            else:
                model(images)
    return sum(p.numel() for p in model.parameters()), counter.get_total_flops() / 2e9


def run_detector(model, images):
    """Meta tensors have no boxes to select, so the heads get as many as the RPN may keep."""
    features, heads = model.backbone(images), model.roi_heads
    rois = torch.empty(model.rpn.post_nms_top_n(), 5)
    if "rpn" in features:
        model.rpn.head([features["rpn"]])
        pooled = heads.box_roi_pool.pool(features, rois)
    else:
        model.rpn.head(list(features.values()))
        pooled = adaconv.functional.deform_roi_pool(features["0"], rois, None, 7, sampling_ratio=2)
    heads.box_predictor(heads.box_head(pooled))


def test_every_model_is_listed():
    assert {row[0] for row in ROWS} == set(adaconv.list_models())


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0] + row[1])
def test_sizes_are_as_counted(row):
    name, neck, height, width, *listed = row
    options = {"involution_neck": True} if neck else {}
    parameters, multiply_adds = measure(name, int(height), int(width), **options)
    assert [f"{parameters:,}", f"{multiply_adds:.2f}"] == listed
