"""The plots show the layers' true geometry, for any model."""

import io

import numpy as np
import torch

from adaconv import nn
from adaconv.plots import overlays, plot_model
from adaconv.plots.deformable import trace_samples
from adaconv.plots.layers import box_importance
from adaconv.plots.trace import Trace


def test_any_model_gets_a_figure_for_each_kind_of_layer_and_is_left_as_it_was():
    model = torch.nn.Sequential(
        nn.ShapeConv2d(1, 4, 3),
        nn.BoxConv2d(4, 4, 12, 12),
        nn.Involution2d(16, 3),
        nn.DeformConv2dPack(16, 2, 3),
    )
    model[0].eval()
    figures = plot_model(model, torch.rand(1, 14, 18))
    assert set(figures) == {"shape_responses", "boxes", "involution_kernels", "sampling_points"}
    assert [layer.training for layer in model] == [False, True, True, True]
    assert model[2].conv1.bn.num_batches_tracked == 0
    assert not any(layer._forward_hooks for layer in model.modules())


@torch.no_grad()
def test_traced_samples_are_where_the_gradient_goes():
    model = torch.nn.Sequential(
        nn.DeformConv2dPack(1, 1, 3, stride=2, padding=1),
        nn.DeformConv2dPack(1, 1, (1, 3), padding=(0, 2), dilation=2),
    )
    for layer in model:
        layer.weight.fill_(1)
        layer.conv_offset.bias.random_(-2, 3)
    image = torch.rand(1, 32, 48)
    unit, *_, samples = trace_samples(Trace(model, image), (0.5, 0.5))
    gradient = torch.autograd.functional.jacobian(lambda x: model(x[None])[0, 0, 8, 12], image)
    assert unit.tolist() == [[16, 24]]
    assert samples.unique(dim=0).tolist() == gradient[0].nonzero().tolist()


def test_roi_bins_shift_by_their_offsets():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = nn.DeformRoIPool((1, 2))

        def forward(self, images):
            offset = torch.tensor([[[[0.0, 1]], [[0, -2]]]])
            return self.pool(images, torch.tensor([[0.0, 4, 6, 24, 16]]), offset=offset)

    axes = plot_model(Model(), torch.rand(3, 32, 32))["roi_bins"].axes[0]
    found = [patch.get_bbox().bounds for patch in axes.patches]
    np.testing.assert_allclose(found, [(4, 6, 10, 10), (16, 4, 10, 10), (4, 6, 20, 10)], atol=1e-5)


def test_a_box_is_as_important_as_its_largest_weight():
    model = torch.nn.Sequential(nn.BoxConv2d(1, 2, 8, 8), torch.nn.Conv2d(2, 2, 1))
    model[1].weight.data = torch.tensor([[1.0, 2], [-3, 0]])[..., None, None]
    trace = Trace(model, torch.rand(1, 8, 8))
    assert box_importance(trace, trace.of(nn.BoxConv2d)[0]).tolist() == [3, 2]


def test_class_names_stay_text():
    name, image = r"_$\nonsense{$", torch.zeros(3, 8, 8)
    legend = overlays.overlay_mask(image, np.zeros((8, 8), int), [name])
    boxes = overlays.overlay_boxes(
        image, [{"label": name, "score": 1, "box": [1, 1, 5, 5]}], [name]
    )
    for figure in (legend, boxes, overlays.overlay_label(image, name, 1)):
        figure.savefig(io.BytesIO())
    assert [text.get_text() for text in legend.axes[0].get_legend().get_texts()] == [name]
