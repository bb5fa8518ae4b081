"""One forward pass, recorded for the plots."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from inspect import signature
from math import log2
from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

Point = tuple[float, float]
POINTS: Sequence[Point] = ((0.25, 0.3), (0.5, 0.5), (0.75, 0.7))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module is back in its own mode."""
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    layer: Any
    arguments: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return next(iter(self.arguments.values()))


class Trace:
    """The layers that `model` calls on one `(C, H, W)` input, in order, with their arguments."""

    def __init__(
        self,
        model: nn.Module,
        input: Tensor,
        image: Tensor | None = None,
        points: Sequence[Point] = POINTS,
    ) -> None:
        if input.ndim != 3:
            raise ValueError(f"input must be one image, (C, H, W); got {tuple(input.shape)}")
        self.calls: list[Call] = []
        self.points = points
        self.size = input.shape[1], input.shape[2]
        """The height and width that the layers work at: a detector resizes its input."""
        picture = (input if image is None else image)[:3].float().cpu()
        picture = picture if len(picture) == 3 else picture[:1].expand(3, -1, -1)
        self.picture = (picture - picture.min()) / (picture.max() - picture.min()).clamp(min=1e-6)
        self._names = {module: name for name, module in model.named_modules()}
        with ExitStack() as stack, evaluating(model):
            for module in self._names:
                stack.enter_context(module.register_forward_hook(self._record, with_kwargs=True))
            self.output = model(input[None])

    def _record(self, layer: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if isinstance(layer, GeneralizedRCNNTransform):
            self.size = output[0].image_sizes[0]
        arguments = signature(layer.forward).bind(*args, **kwargs).arguments
        self.calls.append(Call(self._names[layer], layer, arguments))

    def of(self, *kinds: type) -> list[Call]:
        return [call for call in self.calls if isinstance(call.layer, kinds)]

    def stride(self, maps: Tensor) -> float:
        """Image pixels per cell of `maps`, taken to be a power of two."""
        return 2.0 ** round(log2(max(self.size) / max(maps.shape[-2:])))

    def show(self, axes: Axes, maps: Tensor | None = None, title: str = "", **style: Any) -> None:
        """Draw the image, or a 2-D map stretched over it, in the layers' pixel coordinates."""
        values = (self.picture.permute(1, 2, 0) if maps is None else maps.float().cpu()).numpy()
        height, width = self.size
        axes.imshow(values, extent=(-0.5, width - 0.5, height - 0.5, -0.5), **style)
        axes.set_title(title, fontsize=9, parse_math=False)
        axes.set_axis_off()
