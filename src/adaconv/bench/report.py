"""The results as tables and as a CSV file."""

import csv
import os
import platform
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date
from importlib.metadata import distributions
from math import isnan
from pathlib import Path
from statistics import geometric_mean

import torch
from rich.table import Column, Table

from adaconv.bench.runner import Row

_PACKAGES = ("adaconv", "torch", "numba", "triton", "torchvision", "onnxruntime", "openvino")
_MB = 2**20


def worst_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (isnan(row.speedup), row.speedup))


def describe(row: Row) -> str:
    """One line with every time of a race, in milliseconds."""
    times = {"ours": row.ours, **row.rivals, row.case.limit_name: row.limit, "copy": row.copy}
    listed = ", ".join(f"{name} {_number(1e3 * time)}" for name, time in times.items() if name)
    return f"{row.case.operator} {row.case.label} {_setting(row)}: {listed}"


def race_table(rows: Sequence[Row]) -> Table:
    """A line for each race, the worst first."""
    table = _table(
        ["operator", "case", "setting", "fastest rival"],
        ["rival ms", "ours ms", "speed-up", "x limit", "x copy", "rival MB", "ours MB"],
    )
    for row in worst_first(rows):
        rival = row.rivals.get(row.fastest_rival, torch.nan)
        numbers = [1e3 * rival, 1e3 * row.ours, row.speedup, row.ours / row.limit]
        numbers += [row.ours / row.copy, row.rival_memory / _MB, row.memory / _MB]
        names = [row.case.operator, row.case.label, _setting(row), row.fastest_rival]
        table.add_row(*names, *map(_number, numbers), style="red" if row.speedup < 1 else None)
    return table


def summary_table(rows: Sequence[Row]) -> Table:
    """Geometric means for each operator and pass."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.case.operator, row.setting.passes, row.case.limit_name].append(row)
    table = _table(
        ["operator", "pass", "limit"], ["cases", "speed-up", "worst", "x limit", "x copy"]
    )
    table.title = "Geometric means"
    for names, group in sorted(groups.items()):
        numbers = [
            _mean([row.speedup for row in group]),
            worst_first(group)[0].speedup,
            _mean([row.ours / row.limit for row in group]),
            _mean([row.ours / row.copy for row in group]),
        ]
        table.add_row(*names, str(len(group)), *map(_number, numbers))
    return table


def remarks(rows: Sequence[Row]) -> list[str]:
    """The rivals that did not run, and those whose results differ from ours."""
    absent = {
        f"{row.case.operator}: {name} left out of some or all races ({reason})"
        for row in rows
        for name, reason in row.absent.items()
    }
    return sorted(absent) + [
        f"MISMATCH of {error:.2g} with {name}: {row.case.operator} {row.case.label} {_setting(row)}"
        for row in rows
        for name, error in row.disagreeing.items()
    ]


def machine(device: str) -> dict[str, str]:
    """The hardware and the versions that the figures depend on."""
    if device == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        hardware = f"{_cpu_name()}, {os.cpu_count()} logical cores, {capability}"
    else:
        hardware = torch.cuda.get_device_name()
    versions = [f"{name} {each.version}" for name in _PACKAGES for each in distributions(name=name)]
    return {
        "hardware": hardware,
        "versions": ", ".join([f"python {platform.python_version()}", *dict.fromkeys(versions)]),
        "date": date.today().isoformat(),
    }


def save_csv(rows: Sequence[Row], path: Path, machine: dict[str, str]) -> None:
    """Write a line for each race, the worst first, with a column for each rival."""
    rivals = sorted({name for row in rows for name in row.rivals})
    records = [
        {
            "operator": row.case.operator,
            "case": row.case.label,
            **asdict(row.setting),
            "speedup": _number(row.speedup),
            "ours_ms": _number(1e3 * row.ours),
            "fastest_rival": row.fastest_rival,
            **{f"{name}_ms": _number(1e3 * row.rivals.get(name, torch.nan)) for name in rivals},
            "limit": row.case.limit_name,
            "limit_ms": _number(1e3 * row.limit),
            "copy_ms": _number(1e3 * row.copy),
            "ours_mb": _number(row.memory / _MB),
            "fastest_rival_mb": _number(row.rival_memory / _MB),
            "mismatches": " ".join(row.disagreeing),
            **machine,
        }
        for row in worst_first(rows)
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, records[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)


def _table(names: Sequence[str], numbers: Sequence[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in numbers]
    return Table(*columns, box=None, padding=(0, 1, 0, 0))


def _setting(row: Row) -> str:
    each = row.setting
    return f"{each.passes} {each.layout} {each.precision} {each.form} {each.threads}t"


def _mean(values: Sequence[float]) -> float:
    return geometric_mean([value for value in values if not isnan(value)] or [torch.nan])


def _number(value: float) -> str:
    return "" if isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", platform.machine()))
