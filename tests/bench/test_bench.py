"""The benchmark's logic and its rivals' results. No time is judged."""

import csv
from dataclasses import replace

import pytest
import torch
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from adaconv.bench import Choices, Row, Setting, measure, random_races, report, schedule, timing
from adaconv.bench.case import Rival
from adaconv.bench.operators import OPERATORS, box, deform_aggregate, deform_conv, involution, roi
from adaconv.bench.operators.shape import ShapeConv
from adaconv.cli.bench import bench

TINY_BOX = box.Box(2, 3, 9, 8, boxes=2, stride=2)
TINY = [
    involution.Involution(2, 8, 9, 7, kernel=3, stride=2, dilation=2, group_width=4),
    TINY_BOX,
    deform_conv.DeformConv(2, 8, 9, 7, 3, 2, 2, outputs=6, offset_groups=2, groups=2),
    deform_aggregate.DeformAggregate(2, 8, 9, 7, kernel=3, stride=2, dilation=2, group_width=4),
    roi.RoIPool(2, 4, 9, 8, rois=5, samples=0),
    roi.PSRoIPool(2, 8, 9, 8, rois=5, samples=2, bins=2),
    ShapeConv(2, 8, 9, 8, kernel=3, outputs=6),
]


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-9)


def eager(name):
    return "compiled" not in name


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize("case", TINY, ids=lambda case: case.operator)
@pytest.mark.parametrize(
    "setting",
    [
        Setting("forward", "nchw", "float32", "function"),
        Setting("forward", "channels-last", "float32", "layer"),
        Setting("backward", "channels-last", "bfloat16", "function"),
        Setting("backward", "nchw", "float32", "layer"),
    ],
    ids=lambda setting: f"{setting.passes}-{setting.form}",
)
def test_every_rival_computes_what_we_do(case, setting):
    layout, form = (*case.layouts, setting.layout)[0], (*case.forms, setting.form)[0]
    row = measure(case, replace(setting, layout=layout, form=form), eager, rounds=1)
    expected = {r.name for r in case.rivals if eager(r.name) and not (r.engine and setting.trains)}
    assert all(reason.startswith("needs") for reason in row.absent.values()), row.absent
    assert {*row.rivals, *row.absent} == expected
    assert row.disagreeing == {}
    assert row.memory > 0


def test_wrong_and_missing_rivals_are_named():
    def doubled_gradient(case, setting):
        ours = case.function(setting)
        return lambda input, boxes: ours(input, 2 * boxes - boxes.detach())

    class Case(box.Box):
        rivals = (
            Rival("wrong", doubled_gradient),
            Rival("missing", doubled_gradient, needs=("no_such_package",)),
        )

    row = measure(Case(2, 3, 9, 8, boxes=2), Setting("backward"), rounds=1)
    absent, mismatch = report.remarks([row])
    assert "missing" in absent
    assert "needs no_such_package" in absent
    assert mismatch.startswith("MISMATCH of 1 with wrong")


def test_the_worst_race_against_its_fastest_rival_comes_first():
    times = [{"a": 8.0, "b": 4.0}, {}, {"a": 1.0, "b": 9.0}]
    rows = [Row(TINY_BOX, Setting(), ours=2.0, copy=1.0, rivals=rivals) for rivals in times]
    assert [row.fastest_rival for row in report.worst_first(rows)] == ["a", "b", ""]
    columns = {column.header: list(column.cells) for column in report.summary_table(rows).columns}
    assert (columns["speed-up"], columns["worst"]) == (["1"], ["0.5"])


def test_peak_memory_counts_temporaries():
    assert timing.peak_bytes(lambda: (torch.ones(1000) + torch.ones(1000)).shape, "cpu") == 12000


@given(st.integers())
def test_a_sweep_is_bounded_and_its_cases_depend_only_on_the_seed(seed):
    cases = [case for case, _ in random_races(Choices(), 4, seed)]
    assert [type(case) for case in cases[::4]] == OPERATORS
    assert all(0 < case.work() <= schedule._MAX_WORK for case in cases)
    again = list(random_races(Choices(passes=["forward"]), 4, seed))
    assert [case for case, _ in again] == cases
    assert {setting.passes for _, setting in again} == {"forward"}


def test_the_command_prints_and_saves_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "USER_CASES", TINY)
    path = tmp_path / "results" / "table.csv"
    result = run(
        "--operator=box", "--layout=nchw", "--skip=compiled", "--rounds=1", f"--out={path}"
    )
    assert result.exit_code == 0, result.output
    assert "Geometric means" in result.output
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert sorted(row["passes"] for row in rows) == ["backward", "forward"]
    assert {row["fastest_rival"] for row in rows} == {"cumsum"}
    assert all(f"torch {torch.__version__.split('+')[0]}" in row["versions"] for row in rows)


@pytest.mark.parametrize("option", ["--operator", "--rival", "--case", "--layout"])
def test_a_choice_that_matches_nothing_is_refused(option):
    result = run(option, "nothing")
    assert result.exit_code == 2
    assert "Invalid value" in result.output
