"""The commands. Each imports its function only when it runs, to keep start-up short."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from rich.table import Table
from typer import Argument, BadParameter, Option, Typer

from adaconv.cli.bench import bench

app = Typer(
    help="Involution, box, deformable and shape convolutions: train, inspect, export, time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
console = Console(markup=False, emoji=False, highlight=False)

Checkpoint = Annotated[
    Path, Argument(help="A best.safetensors, or with --model the authors' file.")
]
Data = Annotated[Path, Argument(help="A folder of labelled images.")]
ModelName = Annotated[str | None, Option("--model", help="The model in the authors' checkpoint.")]
Device = Annotated[Literal["auto", "cpu", "cuda", "mps"], Option(help="auto: CUDA if present.")]
Geometry = Annotated[
    Path | None, Option(help="A file or folder. Default: the folder of this name beside images/.")
]
Count = Annotated[int | None, Option(min=1, help="Default: the recipe's.")]


@app.command()
def demo(
    data: Annotated[
        Path | None, Option(help="A folder for each class. Default: scikit-learn's digits.")
    ] = None,
    out: Annotated[Path, Option(dir_okay=False, help="The picture.")] = Path("adaconv-demo.png"),
    epochs: Count = None,
) -> None:
    """Train a small network with each of the four layers, time the layers, and draw them."""
    from adaconv.training.demo import run_demo

    table = Table("Layer", "Accuracy", "Timed on", "Ours", "Plain PyTorch", "Speed-up", box=None)
    for row in run_demo(data, out, epochs):
        times = f"{row.seconds * 1e3:.1f} ms", f"{row.plain_seconds * 1e3:.1f} ms ({row.rival})"
        speedup = f"{row.plain_seconds / row.seconds:.1f}x"
        table.add_row(row.layer, f"{row.accuracy:.1%}", row.timed_on, *times, speedup)
    console.print("", table, "", sep="\n")
    _say("Accuracy is on held-out images. Times are of one layer, forward and backward.")
    _say(f"Saved the learned boxes, sampling points and involution kernels in {out}")


@app.command()
def train(
    model: Annotated[str, Argument(help="Such as rednet26 or box_enet. It sets the task.")],
    data: Data,
    out: Annotated[Path, Option(file_okay=False, help="The run's folder.")],
    epochs: Count = None,
    size: Annotated[
        int | None, Option(min=8, help="The short side. Default: the data's, within limits.")
    ] = None,
    pretrained: Annotated[
        bool | None, Option("--pretrained", help="Start the backbone from ImageNet weights.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="Start the backbone from this classifier.")
    ] = None,
    plain: Annotated[
        bool | None, Option("--plain", help="Train the twin with ordinary convolutions.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    batch_size: Annotated[int | None, Option(min=1, help="For each process.")] = None,
    lr: Annotated[float | None, Option(min=0, help="The peak learning rate.")] = None,
    flip: Annotated[
        bool | None, Option("--flip/--no-flip", help="Mirror images at random. Default: do.")
    ] = None,
    inputs: Annotated[
        Literal["rgb", "rgbd", "rgb-hha"] | None,
        Option(help="A segmenter's input. Default: rgbd for ShapeConv, else rgb."),
    ] = None,
    nyu_classes: Annotated[int | None, Option(help="In the NYUDv2 layout, 40 or 13.")] = None,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=JSON", help="For create_model; repeatable.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32, help="Default: 0.")] = None,
    precision: Annotated[
        Literal["auto", "32-true", "bf16-mixed", "16-mixed"],
        Option(help="auto: mixed on a GPU, float32 on a CPU."),
    ] = "auto",
    device: Device = "auto",
    workers: Annotated[
        int | None, Option(min=0, help="Loading processes. Default: none on a CPU, else up to 8.")
    ] = None,
) -> None:
    """Train a model on a folder of labelled images."""
    from adaconv.training.learner import is_first_process
    from adaconv.training.train import train

    best = train(
        model,
        data,
        out,
        resume=resume,
        device=device,
        precision=precision,
        workers=workers,
        epochs=epochs,
        size=size,
        batch_size=batch_size,
        lr=lr,
        flip=flip,
        pretrained=pretrained,
        weights=weights,
        plain=plain,
        inputs=inputs,
        nyu_classes=nyu_classes,
        seed=seed,
        options=dict(map(_parse_option, option)) if option else None,
    )
    if is_first_process():
        _say(f"Epoch {best['epoch']} scored best, and is in {out / 'best.safetensors'}")


@app.command("eval")
def evaluate(
    checkpoint: Checkpoint,
    data: Data,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    multi_scale: Annotated[
        bool, Option("--multi-scale", help="Segment at six scales, each also mirrored.")
    ] = False,
    split: Annotated[str | None, Option(help="Default: the validation split.")] = None,
    model: ModelName = None,
    device: Device = "auto",
) -> None:
    """Score a checkpoint on labelled images."""
    from adaconv.training.evaluate import evaluate
    from adaconv.training.learner import is_first_process

    options: dict[str, Any] = {"split": split, "multi_scale": multi_scale, "device": device}
    progress = console.is_terminal and not as_json
    scores = evaluate(checkpoint, data, model_name=model, progress=progress, **options)
    if not is_first_process():
        return
    if as_json:
        print(json.dumps(scores))
        return
    per_class = {f"iou {name!r}": value for name, value in scores.pop("iou", {}).items()}
    table = Table(box=None, show_header=False)
    for name, value in (scores | per_class).items():
        table.add_row(name, "absent" if value is None else str(round(value, 4)))
    console.print(table)


@app.command()
def predict(
    checkpoint: Checkpoint,
    images: Annotated[list[Path], Argument(help="Files or folders.")],
    out: Annotated[Path, Option(file_okay=False, help="The folder to write.")] = Path(
        "predictions"
    ),
    threshold: Annotated[float, Option(min=0, max=1, help="A box's least score.")] = 0.5,
    depth: Geometry = None,
    hha: Geometry = None,
    model: ModelName = None,
    classes: Annotated[Path | None, Option(help="Class names, one on each line.")] = None,
    device: Device = "auto",
) -> None:
    """Write labels, masks or boxes for images, with overlays to look at."""
    from adaconv.training.predict import predict

    options: dict[str, Any] = {"depth": depth, "hha": hha, "classes": classes, "device": device}
    rows = predict(checkpoint, images, out, model_name=model, threshold=threshold, **options)
    _say(f"Wrote {out / 'predictions.json'} and {len(rows)} overlays in {out / 'overlays'}")


@app.command()
def inspect(
    checkpoint: Checkpoint,
    image: Path,
    out: Annotated[Path, Option(file_okay=False, help="The folder to write.")] = Path("inspection"),
    point: Annotated[
        tuple[float, float] | None,
        Option(metavar="X Y", help="The unit whose samples to trace, in fractions of the image."),
    ] = None,
    depth: Geometry = None,
    hha: Geometry = None,
    model: ModelName = None,
) -> None:
    """Draw what a checkpoint's adaptive layers do on an image."""
    from adaconv.plots.trace import POINTS
    from adaconv.training.predict import inspect

    if point and not all(0 <= value <= 1 for value in point):
        raise BadParameter(f"X and Y run from 0 to 1; got {point}", param_hint="--point")
    options: dict[str, Any] = {"depth": depth, "hha": hha, "points": [point] if point else POINTS}
    for path in inspect(checkpoint, image, out, model_name=model, **options):
        _say(f"Wrote {path}")


@app.command()
def export(
    checkpoint: Checkpoint,
    out: Annotated[
        Path | None, Option(dir_okay=False, help="Default: the checkpoint's path, ending in .onnx.")
    ] = None,
    shape: Annotated[
        tuple[int, int] | None,
        Option(metavar="H W", help="A detector's input size. Default: its training images'."),
    ] = None,
    model: ModelName = None,
) -> None:
    """Write a fused ONNX model, once ONNX Runtime agrees with PyTorch on it."""
    from adaconv.training.export import export

    if shape and min(shape) < 1:
        raise BadParameter(f"H and W must be positive; got {shape}", param_hint="--shape")
    path, error = export(checkpoint, out, model_name=model, shape=shape)
    _say(f"Wrote {path}; it differs from PyTorch by at most {error:.1e} of the largest output")


app.command()(bench)


def _parse_option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        message = f"expected NAME=JSON, such as output_stride=8; got {text!r}"
        raise BadParameter(message, param_hint="--option") from None


def _say(text: str) -> None:
    console.print(text, soft_wrap=True)
