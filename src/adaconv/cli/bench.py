"""`adaconv bench`."""

import os
import subprocess
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.console import Console
from typer import BadParameter, Exit, Option

from adaconv.bench import Choices, measure, model_races, random_races, report, user_races

# Each library reads its limit as it loads, so these need a new process.
_AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # Inductor would reuse code that it cached for wider vectors, and get wrong results.
    "TORCH_COMPILE_CACHE_KEY_TAG": "avx2",
}


class Pass(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Layout(StrEnum):
    NCHW = "nchw"
    CHANNELS_LAST = "channels-last"


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT64 = "float64"


class Form(StrEnum):
    FUNCTION = "function"
    LAYER = "layer"


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def bench(
    operator: Annotated[
        list[str] | None, Option(help="Only this operator, or with --models this model.")
    ] = None,
    case: Annotated[
        list[str] | None, Option(help="Only cases whose label contains this, such as 56x56.")
    ] = None,
    passes: Annotated[
        list[Pass] | None, Option("--pass", help="backward includes forward. Default: both.")
    ] = None,
    layout: Annotated[list[Layout] | None, Option(help="Default: both.")] = None,
    dtype: Annotated[
        list[Precision] | None, Option(help="bfloat16 is autocast. Default: float32.")
    ] = None,
    form: Annotated[list[Form] | None, Option(help="Default: function.")] = None,
    threads: Annotated[list[int] | None, Option(min=1, help="Default: PyTorch's count.")] = None,
    device: Device = Device.CPU,
    rival: Annotated[list[str] | None, Option(help="Only this rival; 'none' for none.")] = None,
    skip: Annotated[
        list[str] | None, Option(help="Skip rivals whose name contains this, such as compiled.")
    ] = None,
    sweep: Annotated[
        int, Option(min=0, help="Draw this many random cases and settings for each operator.")
    ] = 0,
    seed: Annotated[int, Option(help="The sweep's seed.")] = 0,
    models: Annotated[bool, Option("--models", help="Race whole networks.")] = False,
    avx2: Annotated[
        bool, Option("--avx2", help="Use nothing beyond AVX2. ONNX Runtime cannot be limited.")
    ] = False,
    rounds: Annotated[int, Option(min=1, help="Turns for each entrant; the best counts.")] = 5,
    out: Annotated[Path | None, Option(dir_okay=False, help="Save the table as CSV.")] = None,
) -> None:
    """Race each operator against its rivals. Options that choose can be repeated."""
    if avx2 and not _AVX2_ONLY.items() <= os.environ.items():
        command = [sys.executable, *sys.orig_argv[1:]]
        raise Exit(subprocess.call(command, env=os.environ | _AVX2_ONLY))
    if device == Device.CUDA and not torch.cuda.is_available():
        raise BadParameter("PyTorch finds no GPU", param_hint="--device")
    if sweep and models:
        raise BadParameter("it draws operators, not --models", param_hint="--sweep")
    axes: list[Any] = [
        [each.value for each in axis or ()] for axis in (passes, layout, dtype, form)
    ]
    axes += threads or (), device.value
    choices = Choices(*axes)
    schedule = model_races if models else user_races
    races = list(random_races(choices, sweep, seed) if sweep else schedule(choices))
    _check_names("--operator", operator, {each.operator for each, _ in races})
    _check_names("--rival", rival, {"none", *(r.name for each, _ in races for r in each.rivals)})
    races = [
        (each, setting)
        for each, setting in races
        if each.operator in (operator or [each.operator])
        and any(part in each.label for part in case or [""])
    ]
    if not races:
        raise BadParameter("no case's label contains it", param_hint="--case")

    def admits(name: str) -> bool:
        return name in (rival or [name]) and not any(part in name for part in skip or ())

    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 220)
    machine = report.machine(device.value)
    console.print(*machine.values(), "Times are in milliseconds.", sep="\n")
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, race in enumerate(races, 1):
        rows.append(measure(*race, admits, rounds))
        console.print(f"{number}/{len(races)} {report.describe(rows[-1])}", soft_wrap=True)
        if out is not None:
            report.save_csv(rows, out, machine)
    for part in (
        "",
        report.race_table(rows),
        "",
        report.summary_table(rows),
        *report.remarks(rows),
    ):
        console.print(part)
    if any(row.disagreeing for row in rows):
        raise Exit(1)


def _check_names(option: str, names: list[str] | None, known: set[str]) -> None:
    if unknown := set(names or ()) - known:
        message = f"choose from {', '.join(sorted(known))}; got {', '.join(sorted(unknown))}"
        raise BadParameter(message, param_hint=option)
