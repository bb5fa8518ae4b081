"""One pass over a data set, to find its faults before training does and to size the model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from adaconv.data.dataset import IGNORED, LabelledImages
from adaconv.data.files import DataError


@dataclass(frozen=True)
class Survey:
    shape: tuple[int, int]
    """The height and width of the image of median area."""
    label_counts: Tensor
    """Images, pixels or boxes for each label."""
    box_sides: Tensor
    """Each box's root area, as a fraction of its image's short side."""
    geometry_mean: list[float]
    geometry_std: list[float]


def survey(data: LabelledImages) -> Survey:
    """Decode every sample. Raises one `DataError` that lists the faulty files."""

    def measure(index: int) -> tuple[tuple[int, int], Tensor, Tensor, Tensor] | DataError:
        try:
            image, target = data[index]
        except DataError as error:
            return error
        sides = torch.empty(0)
        if isinstance(target, dict):
            boxes, target = target["boxes"], target["labels"]
            sides = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt() / min(image.shape[1:])
        labels = torch.as_tensor(target).flatten()
        geometry = image[3:].flatten(1).double()
        moments = torch.stack([geometry.mean(1), geometry.square().mean(1)])
        return (
            image.shape[1:],
            labels[labels != IGNORED].bincount(minlength=outputs),
            sides,
            moments,
        )

    outputs = max(data.labels.values(), default=0) + 1
    shapes, box_sides, faults = [], [], []
    counts, moment_sum = torch.zeros(outputs, dtype=torch.long), torch.zeros(())
    console = Console(stderr=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        results = pool.map(measure, range(len(data)))
        quiet = not console.is_terminal
        for result in track(
            results, "Checking files", len(data), console=console, transient=True, disable=quiet
        ):
            if isinstance(result, DataError):
                faults.append(str(result))
                continue
            shapes.append(result[0])
            counts += result[1]
            box_sides += result[2].tolist()
            moment_sum = moment_sum + result[3]
    if faults:
        more = [f"and {len(faults) - 10} more"] if len(faults) > 10 else []
        raise DataError("\n".join(faults[:10] + more))
    height, width = sorted(shapes, key=lambda shape: shape[0] * shape[1])[len(shapes) // 2]
    mean, square = moment_sum / len(data)
    std = (square - mean**2).clamp(min=1).sqrt()
    return Survey((height, width), counts, torch.tensor(box_sides), mean.tolist(), std.tolist())
