"""One race: build the entrants, check that they agree, and time them."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from math import nan

import torch
from torch import Tensor, nn

from adaconv.bench.case import Case, Formula, Rival, Setting
from adaconv.bench.timing import Entrant, clock, peak_bytes, race

# An unfolding rival holds several tensors this large; a CPU would swap rather than refuse.
_MAX_UNFOLDED = 2**29


@dataclass
class Row:
    """A race's result, in seconds and bytes. What was not measured is NaN.

    Attributes:
        copy: the time to move as many bytes as the call's arguments and results hold.
        limit: the time of the case's `limit_name`.
        absent: why each of the other rivals did not run.
        disagreeing: the relative error of each rival whose result is not ours.
    """

    case: Case
    setting: Setting
    ours: float = nan
    copy: float = nan
    limit: float = nan
    memory: float = nan
    rival_memory: float = nan
    rivals: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    disagreeing: dict[str, float] = field(default_factory=dict)

    @property
    def fastest_rival(self) -> str:
        return min(self.rivals, key=self.rivals.__getitem__, default="")

    @property
    def speedup(self) -> float:
        return self.rivals.get(self.fastest_rival, nan) / self.ours


def measure(
    case: Case,
    setting: Setting,
    admits: Callable[[str], bool] = lambda name: True,
    rounds: int = 5,
) -> Row:
    """Race our function or layer against the rivals whose names `admits` accepts."""
    threads = torch.get_num_threads()
    torch.set_num_threads(setting.threads)
    try:
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(setting.trains):
            torch.default_generator.manual_seed(0)
            return _Race(case, setting).run([r for r in case.rivals if admits(r.name)], rounds)
    finally:
        torch.set_num_threads(threads)


class _Step:
    """A call to time: the output, then in training a gradient or None for each leaf."""

    def __init__(self, formula: Formula, inputs: Sequence[Tensor], setting: Setting) -> None:
        self.formula, self.inputs, self.setting = formula, inputs, setting
        self.leaves = list(inputs)
        self.grad_output: Tensor | None = None
        autocasts = setting.precision == "bfloat16"
        self.autocast = (
            torch.autocast(setting.device, torch.bfloat16) if autocasts else nullcontext()
        )

    def __call__(self) -> Sequence[Tensor | None]:
        with self.autocast:
            output = self.formula(*self.inputs)
        if not self.setting.trains:
            return [output]
        if self.grad_output is None:
            # The same values for everyone, in the layout and dtype of each one's output.
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            self.grad_output = torch.empty_like(output).copy_(values.bfloat16())
        gradients = torch.autograd.grad(output, self.leaves, self.grad_output, allow_unused=True)
        return [output.detach(), *gradients]


class _Race:
    def __init__(self, case: Case, setting: Setting) -> None:
        self.case, self.setting, self.row = case, setting, Row(case, setting)
        self.operands = [each.requires_grad_(setting.trains) for each in case.operands(setting)]
        self.layer = setting.module(case.layer(setting)) if setting.form == "layer" else None
        self.inputs = self.operands if self.layer is None else case.layer_inputs(self.operands)
        self.ours = case.function(setting) if self.layer is None else self.layer

    def run(self, candidates: Sequence[Rival], rounds: int) -> Row:
        case, setting, row = self.case, self.setting, self.row
        ours = Entrant("ours", self._step(self.ours))
        copy = Entrant("copy", self._copy(ours.step()))  # type: ignore[arg-type]
        steady = [ours, copy]
        if case.limit_name:
            steady.append(Entrant("limit", _Step(case.limit(setting), self.operands, setting)))
        comparable = case.expected(self.ours) if candidates else None
        expected = self._step(comparable)() if comparable is not None else []
        rivals = []
        for rival in candidates:
            if rival.engine and (setting.device != "cpu" or setting.trains):
                continue
            if reason := self._obstacle(rival):
                row.absent[rival.name] = reason
            else:
                try:
                    rivals.append(self._enter(rival, expected))
                except RuntimeError as error:
                    row.absent[rival.name] = f"failed: {str(error).strip().splitlines()[0]}"
        race(steady, rivals, setting.device, rounds)
        row.ours, row.copy = ours.seconds, copy.seconds
        row.limit = steady[2].seconds if case.limit_name else nan
        row.rivals = {rival.name: rival.seconds for rival in rivals}
        row.memory = peak_bytes(ours.step, setting.device)
        for entrant in rivals:
            if entrant.name == row.fastest_rival and not entrant.own_threads:
                row.rival_memory = peak_bytes(entrant.step, setting.device)
        return row

    def _step(self, formula: Formula, core: Formula | None = None) -> _Step:
        step = _Step(formula, self.inputs, self.setting)
        for module in (self.layer, core):
            if isinstance(module, nn.Module):
                step.leaves += [each for each in module.parameters() if each.requires_grad]
        return step

    def _copy(self, results: Sequence[Tensor | None]) -> Callable[[], Tensor]:
        traffic = _bytes([*self.inputs, *results])
        if self.setting.trains:
            traffic += _bytes([*self.inputs, results[0]])
        source = torch.ones(traffic // 8 + 1, device=self.setting.device)
        target = torch.zeros_like(source)
        return lambda: target.copy_(source)

    def _obstacle(self, rival: Rival) -> str:
        if missing := [package for package in rival.needs if find_spec(package) is None]:
            return f"needs {' and '.join(missing)}"
        if rival.unfolds and self.setting.device == "cpu" and self.case.work() > _MAX_UNFOLDED:
            return "too much memory"
        return ""

    def _enter(self, rival: Rival, expected: Sequence[Tensor | None]) -> Entrant:
        core = rival.build(self.case, self.setting)
        formula = core if self.layer is None else self.case.twin(self.layer, core)
        if rival.compiled:
            torch.compiler.reset()
            # Or it would skip the rounding of offsets that every other entrant does.
            options: dict = {"emulate_precision_casts": self.setting.precision == "bfloat16"}
            formula = torch.compile(formula, dynamic=False, fullgraph=True, options=options)
        step = self._step(formula, core)
        entrant = Entrant(rival.name, step, own_threads=rival.engine)
        start = time.perf_counter()
        results = step()
        first_call = time.perf_counter() - start
        error = max(map(_relative_error, results, expected), default=0)
        if error > (0.1 if self.setting.precision == "bfloat16" else 0.01):
            self.row.disagreeing[rival.name] = error
        # One call is enough for a very slow rival, unless it was compiling.
        slow = first_call > 2 and not (rival.compiled or rival.engine)
        on_cpu = self.setting.device == "cpu"
        entrant.seconds = first_call if slow and on_cpu else clock(step, self.setting.device)
        return entrant


def _bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _relative_error(found: Tensor | None, expected: Tensor | None) -> float:
    """Of the mean, as a few samples round to the other side of a pixel and change their slope."""
    if found is None or expected is None:
        return 0
    error = (found.float() - expected).abs().mean() / (expected.float().abs().mean() + 1e-6)
    return error.nan_to_num(torch.inf).item()
