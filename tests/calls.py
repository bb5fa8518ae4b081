"""Random calls of each function, and their comparison with the float64 reference."""

from dataclasses import dataclass, replace

import torch
from torch.nn.modules.utils import _pair

import adaconv
from adaconv import functional

LAYOUTS = ("contiguous", "channels_last", "reversed", "gapped", "expanded")


@dataclass(frozen=True)
class Call:
    function: str
    tensors: dict
    options: dict

    def __repr__(self):
        tensors = {k: (*v.shape, v.dtype, v.stride()) for k, v in self.present.items()}
        return f"{self.function}({tensors}, {self.options})"

    @property
    def present(self):
        return {name: tensor for name, tensor in self.tensors.items() if tensor is not None}

    @property
    def differentiable(self):
        return [name for name in self.present if name != "rois"]

    def __call__(self, function=None):
        return (function or getattr(functional, self.function))(**self.tensors, **self.options)

    def having(self, **arguments):
        tensors = {name: arguments.pop(name, tensor) for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, options=self.options | arguments)

    def to(self, device=None, dtype=None):
        """Move the tensors. RoIs, like a detector's, are never of a half type."""
        wide = dtype and torch.promote_types(dtype, torch.float32)
        moved = {k: v.to(device, wide if k == "rois" else dtype) for k, v in self.present.items()}
        return self.having(**moved)

    def results(self, grad_output=None, wanted=None, function=None):
        """The output, and the gradients of the `wanted` tensors under their names."""
        wanted = wanted or self.differentiable
        leaves = {name: self.tensors[name].detach().requires_grad_() for name in wanted}
        output = self.having(**leaves)(function)
        grad_output = upstream(output) if grad_output is None else grad_output
        gradients = torch.autograd.grad(output, list(leaves.values()), grad_output.to(output))
        return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def upstream(output):
    """A random gradient for `output`, with the same values in every dtype."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return ((values * 16).round() / 16).to(output)


def lay_out(tensor, layout):
    """`tensor` with other strides. `expanded` repeats its first entry."""
    if layout == "channels_last" and tensor.dim() > 3:
        return tensor.movedim((-2, -1), (1, 2)).contiguous().movedim((1, 2), (-2, -1))
    if layout == "reversed":
        order = tuple(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if layout == "gapped":  # A kernel that ignores strides reads NaN.
        return torch.stack([torch.full_like(tensor, torch.nan), tensor], -1)[..., 1]
    return tensor[:1].expand_as(tensor) if layout == "expanded" else tensor


def assert_matches_reference(call, grad_layout="contiguous"):
    """Allow four times the error of the reference in the same dtype, and a few roundings."""
    with adaconv.backend("reference"):
        grad_output = lay_out(upstream(call()), grad_layout)
        plain = call.results(grad_output)
        dense = {name: each.double().contiguous() for name, each in call.present.items()}
        exact = call.having(**dense).results(grad_output.contiguous())
    for name, found in call.results(grad_output).items():
        assert found.dtype == plain[name].dtype, name
        expected = exact[name]
        scale = max(_largest(expected), 1)
        # No wider type can measure float64's own error, which therefore gets more roundings.
        roundings = {torch.float64: 1024, torch.float32: 16}.get(found.dtype, 2)
        allowed = roundings * torch.finfo(found.dtype).eps * scale
        allowed += 4 * _largest(plain[name] - expected)
        torch.testing.assert_close({name: found.double()}, {name: expected}, rtol=0, atol=allowed)


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0


def _window(size, kernel, stride, padding, dilation):
    """The output size, and the options that give it."""
    axes = zip(size, *map(_pair, (kernel, stride, padding, dilation)), strict=True)
    output = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    return output, {"stride": stride, "padding": padding, "dilation": dilation}


def involution(
    batch=2, size=(5, 7), groups=2, width=4, kernel=(3, 3), stride=1, padding=1, dilation=1
):
    output, options = _window(size, kernel, stride, padding, dilation)
    input = torch.randn(batch, groups * width, *size)
    tensors = {"input": input, "kernel": torch.randn(batch, groups, *kernel, *output)}
    return Call("involution2d", tensors, options)


def box(batch=2, size=(5, 7), channels=3, filters=2, **options):
    reach = torch.tensor(size).unsqueeze(1)
    edges = (torch.randn(channels, filters, 2, 2) * reach / 2).sort().values.flatten(2)
    tensors = {"input": torch.randn(batch, channels, *size), "boxes": edges}
    return Call("box_conv2d", tensors, options)


def deform_conv(
    batch=2,
    size=(5, 7),
    channels=8,
    outputs=6,
    groups=1,
    offset_groups=2,
    kernel=(3, 3),
    stride=1,
    padding=1,
    dilation=1,
    bias=True,
    mask=True,
):
    output, options = _window(size, kernel, stride, padding, dilation)
    samples = offset_groups * kernel[0] * kernel[1]
    weight = torch.randn(outputs, channels // groups, *kernel)
    tensors = {
        "input": torch.randn(batch, channels, *size),
        "offset": 1.5 * torch.randn(batch, 2 * samples, *output),
        "weight": weight / weight[0].numel() ** 0.5,
        "bias": torch.randn(outputs) if bias else None,
        "mask": torch.randn(batch, samples, *output) if mask else None,
    }
    return Call("deform_conv2d", tensors, options)


def deform_aggregate(
    batch=2, size=(5, 7), groups=2, width=4, kernel=(3, 3), stride=1, padding=1, dilation=1, scale=1
):
    output, options = _window(size, kernel, stride, padding, dilation)
    samples = groups * kernel[0] * kernel[1]
    tensors = {
        "input": torch.randn(batch, *size, groups * width),
        "offset": 1.5 * torch.randn(batch, *output, 2 * samples),
        "mask": torch.randn(batch, *output, samples),
    }
    options |= {"kernel_size": kernel, "groups": groups, "offset_scale": scale}
    return Call("deform_aggregate2d", tensors, options)


# No RoI of whole image pixels then has samples on a map's whole pixels, where slopes jump.
SCALE = 0.4137


def random_rois(count, batch, size, margin=0.2):
    """RoIs that leave the image by up to `margin` of its size."""
    ends = torch.rand(count, 2, 2).sort(1).values * (1 + 2 * margin) - margin
    corners = (ends * torch.tensor(size[::-1]) / SCALE).flatten(1)
    return torch.cat([torch.randint(max(batch, 1), (count, 1)), corners], 1)


def roi_pool(batch=2, size=(5, 7), channels=4, bins=(2, 3), samples=0, offset=True, count=None):
    count = 2 * batch if count is None else count
    tensors = {
        "input": torch.randn(batch, channels, *size),
        "rois": random_rois(count, batch, size),
        "offset": torch.randn(count, 2, *bins) if offset else None,
    }
    options = {"output_size": bins, "spatial_scale": SCALE, "sampling_ratio": samples}
    return Call("deform_roi_pool", tensors, options)


def psroi_pool(
    batch=2,
    size=(5, 7),
    classes=2,
    width=1,
    group_size=2,
    bins=2,
    parts=2,
    samples=2,
    offset=True,
    count=None,
):
    count = 2 * batch if count is None else count
    tensors = {
        "input": torch.randn(batch, classes * width * group_size**2, *size),
        # Unmoved samples of a RoI that starts outside can fall exactly on the keep limit.
        "rois": random_rois(count, batch, size).clamp(min=-torch.inf if offset else 0),
        "offset": torch.randn(count, 2 * classes, parts, parts) if offset else None,
    }
    options = {"spatial_scale": SCALE, "output_dim": classes * width, "group_size": group_size}
    options |= {"pooled_size": bins, "part_size": parts, "sample_per_part": samples}
    return Call("deform_psroi_pool", tensors, options)


BUILDERS = [involution, box, deform_conv, deform_aggregate, roi_pool, psroi_pool]
