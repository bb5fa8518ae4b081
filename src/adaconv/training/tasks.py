"""What differs between classification, segmentation and detection."""

from collections.abc import Sequence
from math import ceil, prod
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate
from torchmetrics.classification import MulticlassAccuracy, MulticlassStatScores
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.transforms import v2

from adaconv.data.dataset import IGNORED
from adaconv.data.survey import Survey
from adaconv.data.transforms import CropAtObject, longest_side, scaled_shape
from adaconv.models.block_list import BlockList
from adaconv.nn import ShapeConv2d
from adaconv.training.card import Card
from adaconv.training.recipes import Recipe

Scores = dict[str, Any]
Size = Sequence[int]

# Neighbouring depths differ by far less than a scene's depths do.
_DEPTH_SHAPE_GAIN = 40


class Task(nn.Module):
    """A task's augmentation, loss, predictions and scores."""

    headline: str
    """The score that picks the best epoch."""
    scoring_batch = 1
    """Images of mixed sizes cannot share a batch without changing each other's result."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card

    def augmentation(self, survey: Survey, size: int) -> list[v2.Transform]:
        """The steps that vary a training sample and bring it to `size`."""
        raise NotImplementedError

    def views(self, survey: Survey, size: int) -> int:
        """How often an epoch shows each image."""
        return 1

    def adapt(self, model: nn.Module, survey: Survey, recipe: Recipe) -> None:
        """Get ready to train a new model on the surveyed data."""

    @staticmethod
    def collate(samples: list[tuple[Any, Any]]) -> Any:
        return default_collate(samples)

    def loss(self, model: nn.Module, inputs: Any, targets: Any) -> Tensor:
        raise NotImplementedError

    def predict(self, model: nn.Module, input: Tensor, size: Size) -> Any:
        """The result for one preprocessed image that is stored at `size`."""
        raise NotImplementedError

    def update(self, model: nn.Module, inputs: Any, targets: Any) -> None:
        """Count a batch towards the scores."""
        raise NotImplementedError

    def finish(self) -> Scores:
        """The scores of the batches that all processes have counted since the last call."""
        raise NotImplementedError


class Classification(Task):
    headline = "accuracy"
    scoring_batch = 64

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.accuracy = MulticlassAccuracy(card.outputs, average="micro")

    def augmentation(self, survey: Survey, size: int) -> list[v2.Transform]:
        return [v2.Resize(size), v2.RandomCrop(size, size // 12, padding_mode="reflect")]

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(_channels_last(inputs)), targets, label_smoothing=0.1)

    def predict(self, model: nn.Module, input: Tensor, size: Size) -> Tensor:
        return model(_channels_last(input[None]))[0].softmax(0)

    def update(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
        self.accuracy.update(model(_channels_last(inputs)).argmax(1), targets)

    def finish(self) -> Scores:
        accuracy = self.accuracy.compute().item()
        self.accuracy.reset()
        return {"accuracy": accuracy}


class Segmentation(Task):
    headline = "miou"
    class_weights: Tensor

    def __init__(self, card: Card, multi_scale: bool = False) -> None:
        super().__init__(card)
        self.multi_scale, self.dice = multi_scale, 0.0
        self.encoder_head: nn.Conv2d | None = None
        self.register_buffer("class_weights", torch.ones(card.outputs), persistent=False)
        self.counts = MulticlassStatScores(card.outputs, average=None, ignore_index=IGNORED)

    def augmentation(self, survey: Survey, size: int) -> list[v2.Transform]:
        fill = {tv_tensors.Image: list(self.card.preprocessing.mean), tv_tensors.Mask: IGNORED}
        return [
            v2.RandomShortestSize(list(range(size, size + size // 4 + 1))),
            v2.RandomCrop(scaled_shape(survey.shape, size), pad_if_needed=True, fill=fill),
        ]

    @torch.no_grad()
    def adapt(self, model: nn.Module, survey: Survey, recipe: Recipe) -> None:
        # ENet's weighting: mean IoU values a rare class as much as a common one.
        frequencies = survey.label_counts / survey.label_counts.sum()
        self.class_weights = 1 / torch.log(1.1 + frequencies)
        self.dice = recipe.dice
        first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
        has_depth = "depth" in self.card.preprocessing.geometry
        if has_depth and torch.equal(first.weight[:, -1], first.weight[:, 0]):
            # A copy of the red filters would spoil the pretrained features and miss the slopes.
            first.weight[:, -1] = 0
            if isinstance(first, ShapeConv2d):
                first.Shape[-1] = (_DEPTH_SHAPE_GAIN - 1) * first.D_diag[-1]
        if isinstance(model, BlockList):
            # Little gradient gets through the few channels of ENet's and ERFNet's decoders,
            # so the encoder is given a classifier of its own while it trains.
            self.encoder_head = nn.Conv2d(128, self.card.outputs, 1)
            prior = (frequencies * self.class_weights).clamp(min=1e-3).log()
            for classifier in (self.encoder_head, model[-1]):
                classifier.get_parameter("bias").copy_(prior - prior.mean())

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.encoder_head is None:
            logits = model(_channels_last(inputs))
            loss = self._cross_entropy(logits, targets)
            return loss + self.dice * _dice_loss(logits, targets) if self.dice else loss
        encoded: list[Tensor] = []
        decoder = next(block for block in model.children() if _enlarges(block))
        with decoder.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0])):
            loss = self._cross_entropy(model(_channels_last(inputs)), targets)
        centres = targets[:, 4::8, 4::8]
        coarse = self.encoder_head(encoded[0])[..., : centres.shape[1], : centres.shape[2]]
        return loss + 2 * self._cross_entropy(coarse, centres)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = self.class_weights
        total = F.cross_entropy(logits, targets, weights, ignore_index=IGNORED, reduction="sum")
        # The library's mean is NaN for a batch with no labelled pixel.
        return total / (weights[targets] * (targets != IGNORED)).sum().clamp(min=1)

    def predict(self, model: nn.Module, input: Tensor, size: Size) -> Tensor:
        def logits(view: Tensor) -> Tensor:
            return _resize(model(_channels_last(view)), size)[0]

        if not self.multi_scale:
            return logits(input[None]).max(0).indices
        votes = torch.zeros(self.card.outputs, *size, device=input.device)
        for scale in (0.5, 0.75, 1, 1.25, 1.5, 1.75):
            # As ShapeConv's authors do: the nearest multiple of 16, with ties going down.
            sides = [max(16, -int((8 - side * scale) // 16) * 16) for side in input.shape[1:]]
            view = _resize(input[None], sides)
            votes += logits(view).softmax(0) + logits(view.flip(-1)).softmax(0).flip(-1)
        return votes.max(0).indices

    def update(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
        for input, target in zip(inputs, targets.as_subclass(Tensor), strict=True):
            self.counts.update(self.predict(model, input, target.shape)[None], target[None])

    def finish(self) -> Scores:
        hits, false_alarms, _, _, labelled = self.counts.compute().view(-1, 5).T
        self.counts.reset()
        # An absent class gets NaN, which the means skip. The library's own means would count 0.
        iou = (hits / (labelled + false_alarms))[self.card.reserved :]
        return {
            "miou": iou.nanmean().item(),
            "pixel_accuracy": (hits.sum() / labelled.sum()).item(),
            "mean_accuracy": (hits / labelled).nanmean().item(),
            "iou": {
                name: None if value.isnan() else value.item()
                for name, value in zip(self.card.classes, iou, strict=True)
            },
        }


class Detection(Task):
    headline = "map"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.results: list[tuple[dict[str, Tensor], dict[str, Tensor]]] = []

    def augmentation(self, survey: Survey, size: int) -> list[v2.Transform]:
        longest = longest_side(survey.shape, size)
        return [v2.RandomShortestSize(size, longest), CropAtObject(self._crop(survey, size))]

    def views(self, survey: Survey, size: int) -> int:
        side = self._crop(survey, size)
        return round(prod(max(each / side, 1) for each in scaled_shape(survey.shape, size)))

    @staticmethod
    def _crop(survey: Survey, size: int) -> int:
        """Small objects need large images, but a step need only see a few of them."""
        largest = survey.box_sides.quantile(0.98).item() * size
        return 32 * ceil(max(1.5 * largest, size / 2) / 32)

    def adapt(self, model: Any, survey: Survey, recipe: Recipe) -> None:
        model.transform._skip_resize = True  # In training only, where crops come at their scale.

    @staticmethod
    def collate(samples: list[tuple[Any, Any]]) -> Any:
        return [list(column) for column in zip(*samples, strict=True)]

    def loss(self, model: nn.Module, inputs: list[Tensor], targets: list[dict]) -> Tensor:
        targets = [{k: t[k][t["iscrowd"] == 0] for k in ("boxes", "labels")} for t in targets]
        return torch.stack([loss.float() for loss in model(inputs, targets).values()]).sum()

    def predict(self, model: nn.Module, input: Tensor, size: Size) -> dict[str, Tensor]:
        return model([input])[0]

    def update(self, model: nn.Module, inputs: list[Tensor], targets: list[dict]) -> None:
        for found, target in zip(model(inputs), targets, strict=True):
            self.results.append((_on_cpu(found), _on_cpu(target)))

    def finish(self) -> Scores:
        # The metric's own gathering hangs unless every process saw equally many images.
        shares: list[Any] = [self.results]
        if dist.is_available() and dist.is_initialized():
            shares = [None] * dist.get_world_size()
            dist.all_gather_object(shares, self.results)
        self.results = []
        metric = MeanAveragePrecision(sync_on_compute=False)
        metric.warn_on_many_detections = False
        metric.update(*self.collate([pair for share in shares for pair in share]))
        results = metric.compute()
        # COCO's code gives -1 where there is nothing to score.
        return {"map": max(results["map"].item(), 0), "map50": max(results["map_50"].item(), 0)}


TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "segmentation": Segmentation,
    "detection": Detection,
}


def _dice_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """A smooth stand-in for one minus the mean IoU of a batch's classes, on every other pixel."""
    labels = targets.as_subclass(Tensor)[:, None, ::2, ::2]
    chances = logits[..., ::2, ::2].float().softmax(1) * (labels != IGNORED)
    truth = labels == torch.arange(logits.shape[1], device=labels.device).view(-1, 1, 1)
    shared, found, labelled = (each.sum((0, 2, 3)) for each in (chances * truth, chances, truth))
    losses, present = 1 - 2 * shared / (found + labelled + 1), labelled > 0
    return (losses * present).sum() / present.sum().clamp(min=1)


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _enlarges(block: nn.Module) -> bool:
    return any(isinstance(layer, nn.ConvTranspose2d) for layer in block.modules())


def _resize(maps: Tensor, size: Size) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")


def _on_cpu(boxes: dict[str, Tensor]) -> dict[str, Tensor]:
    plain = {key: value.as_subclass(Tensor).cpu() for key, value in boxes.items()}
    return {key: v.float() if v.is_floating_point() else v for key, v in plain.items()}
