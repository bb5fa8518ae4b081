import copy

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

import adaconv
from adaconv import fuse
from adaconv.nn import BoxConv2d, DeformConv2dPack, Involution2d, ShapeConv2d


def norms(model):
    return [name for name, module in model.named_modules() if hasattr(module, "running_var")]


def check(model, input, left=0, **keywords):
    """Fuse a model with trained-looking norms: the copy is equal and the model untouched."""
    model, input = model.double(), input.double()
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_mean", "bias", "Shape")):
            tensor.normal_(std=0.1)
        elif name.endswith(("running_var", "bn.weight", "bn3.weight", "Base")):
            tensor.uniform_(1, 2)
    state = copy.deepcopy(model.state_dict())
    fused = fuse(model)
    assert model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert len(norms(fused)) == left
    assert not any(module.training for module in fused.modules())
    with torch.no_grad():
        torch.testing.assert_close(fused(input, **keywords), model.eval()(input, **keywords))
    return fused


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (torchvision.models.mobilenet_v3_small, 0),
        (lambda: timm.create_model("tf_mobilenetv3_small_075"), 0),
        (lambda: smp.Unet("resnet18", encoder_weights=None), 0),
        (lambda: adaconv.create_model("rednet26", num_classes=3), 0),
        # The first block normalises a concatenation.
        (lambda: adaconv.create_model("box_enet", num_classes=3, input_size=32), 1),
    ],
    ids=["torchvision", "timm", "smp", "rednet", "box_enet"],
)
def test_networks(build, left):
    check(build(), torch.randn(1, 3, 32, 32) / 10, left)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2),
        lambda: nn.ConvTranspose2d(4, 4, 3, 2, groups=2),
        lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
        lambda: ShapeConv2d(4, 4, 3, bias=False),
        lambda: DeformConv2dPack(4, 4, 3),
        lambda: Involution2d(4, 3, group_channels=2),
        lambda: BoxConv2d(4, 1, 8, 8, stride_w=2, exact=False),
    ],
)
@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d, torchvision.ops.FrozenBatchNorm2d, timm.layers.BatchNormAct2d]
)
def test_each_layer_absorbs_each_norm(build, norm):
    check(nn.Sequential(nn.Sequential(build()), norm(4)), torch.randn(2, 4, 5, 6))


def test_shapeconv_becomes_a_plain_convolution_and_stays_one():
    input = torch.randn(1, 3, 5, 5).double()
    fused = check(ShapeConv2d(3, 4, 3), input)
    assert type(fused) is nn.Conv2d
    assert torch.equal(fuse(fused)(input), fused(input))


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.bn, self.wiring = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), wiring
        self.tail = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x, raw=None):
        return self.tail(self.conv(x) if raw is not None else self.wiring(self, x))


class Branching(Wired):
    def forward(self, x):
        if x.dim() != 4:
            raise ValueError("x must be a batch")
        return self.tail(self.wiring(self, x))


@pytest.mark.parametrize(
    ("wiring", "left"),
    [
        (lambda m, x: m.bn(m.conv(m.bn(m.conv(x)))), 0),
        (lambda m, x: m.bn(m.conv(x if x.sum() > 0 else -x)), 0),
        (lambda m, x: m.bn(m.conv(x).relu()), 1),
        (lambda m, x: m.bn(y := m.conv(x)) + y, 1),
        (lambda m, x: m.bn(m.conv(x)) + m.conv(x), 1),
        (lambda m, x: m.bn(m.conv(x)) + m.bn(x), 1),
        (lambda m, x: m.bn(m.conv(x)) * m.conv.weight.sum(), 1),
        (lambda m, x: m.bn(m.conv(x)) * m.bn.running_var.sum(), 1),
        (lambda m, x: m.conv(x) if x.abs().sum() > 0 else m.bn(m.conv(x)), 1),
        (lambda m, x: m.bn(m.conv(x)) + m.tail[0](x), 1),
        (lambda m, x: m.bn(m.conv(x)) * len(x) + m.tail[0](x), 2),
    ],
)
def test_only_exclusive_pairs_are_folded(wiring, left):
    check(Branching(wiring), torch.randn(2, 4, 3, 3), left)


def test_a_path_chosen_by_an_optional_argument_counts():
    check(Wired(lambda m, x: m.bn(m.conv(x))), torch.randn(2, 4, 3, 3), 1, raw=True)


def test_the_parts_of_an_untraceable_model_are_still_folded():
    model = Branching(lambda m, x: m.conv(x) * len(x))
    model.tail = torchvision.ops.Conv2dNormActivation(4, 4)
    assert norms(check(model, torch.randn(2, 4, 3, 3), 1)) == ["bn"]


def test_hooks_ties_pruning_and_batch_statistics_are_respected():
    pairs = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(5)]
    seen = []
    pairs[0][0].register_forward_hook(lambda _, __, output: seen.append(output) or output.abs())
    pairs[1][0].weight = pairs[2][0].weight
    prune.l1_unstructured(pairs[3][0], "weight", 0.5)
    pairs[4][1] = nn.BatchNorm2d(4, track_running_stats=False)
    fused = check(nn.Sequential(*pairs), torch.randn(2, 4, 3, 3), 3)
    assert norms(fused) == ["0.1", "3.1", "4.1"]
    assert [type(each) for each in seen] == [torch.Tensor] * 2
