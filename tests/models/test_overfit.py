"""Each segmenter and detector learns two photographs: a temple and a flower."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

import adaconv
from tests.models.helpers import shallow, small

datasets = pytest.importorskip("sklearn.datasets")

# Around the temple and the flower, in fractions of the image.
BOXES = torch.tensor([[0.05, 0.1, 0.6, 0.95], [0.26, 0.2, 0.7, 0.85]])


def photographs(size):
    images = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images])
    return F.interpolate(images.permute(0, 3, 1, 2) / 255, size, mode="area")


def train(model, loss, steps, lr):
    model.to(memory_format=torch.channels_last)
    # At the full rate, one Adam step would move offsets off these tiny maps.
    groups = adaconv.parameter_groups(model, lr, offset_multiplier=0.01)
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    # So few steps leave the running statistics behind the weights.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
        elif isinstance(module, torch.nn.Dropout | torch.nn.Dropout2d):
            module.eval()
    with torch.no_grad():
        loss()
    model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "steps", "lr"),
    [
        ("enet", 40, 2e-2),
        ("box_enet", 100, 1e-2),
        ("box_only_enet", 100, 1e-2),
        ("erfnet", 80, 1e-2),
        ("box_erfnet", 40, 1e-2),
        ("rednet50_semantic_fpn", 15, 1e-3),
        ("deform_deeplab_resnet18", 20, 2e-3),
        ("shapeconv_deeplabv3plus_resnet18", 15, 2e-3),
    ],
)
def test_segmenter(name, steps, lr):
    side = 96 if name == "deform_deeplab_resnet18" else 40  # Its logits are at stride 16.
    images = photographs((side, side)) * 4 - 2
    masks = torch.zeros(2, side, side, dtype=torch.int64)
    for index, (left, top, right, bottom) in enumerate((BOXES * side).long()):
        masks[index, top:bottom, left:right] = index + 1
    model = shallow(small(name))
    train(model, lambda: F.cross_entropy(model(images), masks), steps, lr)
    predicted = model(images).argmax(1)
    for label in range(3):
        found, wanted = predicted == label, masks == label
        assert (found & wanted).sum() / (found | wanted).sum() > 0.75


@pytest.mark.parametrize(
    ("name", "lr"),
    [
        ("deform_faster_rcnn_resnet18", 1e-3),
        ("deform_rfcn_resnet18", 3e-3),
        ("rednet50_faster_rcnn", 3e-4),
    ],
)
def test_detector(name, lr):
    images = photographs((64, 64))
    targets = [{"boxes": BOXES[[i]] * 64, "labels": torch.tensor([i + 1])} for i in range(2)]
    sampling = {"box_batch_size_per_image": 8, "box_positive_fraction": 0.5}
    model = shallow(small(name, anchor_sizes=(24, 32, 40, 48, 64), **sampling))
    train(model, lambda: sum(model(images, targets).values()), 70, lr)
    for found, target in zip(model(images), targets, strict=True):
        assert found["labels"][0] == target["labels"]
        assert found["scores"][0] > 0.5
        assert box_iou(found["boxes"][:1], target["boxes"]) > 0.7
