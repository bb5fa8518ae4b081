"""What a race is made of: a case, the setting it runs in, and its rivals."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from random import Random
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

Pass = Literal["forward", "backward"]
Layout = Literal["nchw", "channels-last"]
Precision = Literal["float32", "bfloat16", "float64"]
Form = Literal["function", "layer"]
Formula = Callable[..., Tensor]


@dataclass(frozen=True)
class Setting:
    """How a case runs. `backward` includes the forward pass, and `bfloat16` means autocast."""

    passes: Pass = "forward"
    layout: Layout = "nchw"
    precision: Precision = "float32"
    form: Form = "function"
    threads: int = 1
    device: str = "cpu"

    @property
    def trains(self) -> bool:
        return self.passes == "backward"

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.contiguous_format if self.layout == "nchw" else torch.channels_last

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "float64" else torch.float32

    def activation(self, values: Tensor) -> Tensor:
        """Four-dimensional `values` as an earlier layer would hand them over."""
        dtype = getattr(torch, self.precision)
        return values.to(self.device, dtype, memory_format=self.memory_format)

    def parameter(self, values: Tensor) -> Tensor:
        """`values` as a model would hold them."""
        layout = self.memory_format if values.dim() == 4 else torch.contiguous_format
        return values.to(self.device, self.parameter_dtype, memory_format=layout)

    def module(self, module: nn.Module) -> nn.Module:
        """Move `module` to this setting and mode."""
        placed: Any = module.train(self.trains)
        return placed.to(self.device, self.parameter_dtype, memory_format=self.memory_format)


@dataclass(frozen=True)
class Rival:
    """Another way to compute a case.

    Attributes:
        build: takes the case and the setting, and returns a function of the case's operands.
        needs: the packages it imports.
        compiled: it runs under `torch.compile`.
        engine: an inference engine, for forward passes on the CPU, with threads of its own.
        unfolds: it holds a copy of the input for every tap.
    """

    name: str
    build: Callable[[Any, Setting], Formula]
    needs: tuple[str, ...] = ()
    compiled: bool = False
    engine: bool = False
    unfolds: bool = False


@dataclass(frozen=True)
class Case:
    """One problem size. Each operator's subclass adds its options, formulas and rivals."""

    batch: int
    channels: int
    height: int
    width: int

    operator: ClassVar[str]
    rivals: ClassVar[tuple[Rival, ...]]
    # Where not empty, the only layouts or forms that the operator has.
    layouts: ClassVar[tuple[Layout, ...]] = ()
    forms: ClassVar[tuple[Form, ...]] = ()
    # The name of what `limit` times.
    limit_name: ClassVar[str] = ""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.channels, self.height, self.width

    @property
    def label(self) -> str:
        """The input's shape, then the options that differ from their defaults."""
        options = [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)[4:]
            if getattr(self, field.name) != field.default
        ]
        return " ".join(["x".join(map(str, self.shape)), *options])

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        """Draw random options for an input of about this shape."""
        raise NotImplementedError

    def work(self) -> int:
        """About how many values the largest tensor of an unfolding formula holds."""
        return self.batch * self.channels * self.height * self.width

    def operands(self, setting: Setting) -> list[Tensor]:
        """Random tensor arguments, the input first."""
        return [setting.activation(torch.randn(self.shape))]

    def function(self, setting: Setting) -> Formula:
        """Our function of the operands."""
        raise NotImplementedError

    def layer(self, setting: Setting) -> nn.Module:
        """Our layer, a function of `layer_inputs`."""
        raise NotImplementedError

    def layer_inputs(self, operands: list[Tensor]) -> list[Tensor]:
        return operands[:1]

    def twin(self, layer: Any, core: Formula) -> Formula:
        """`layer` in plain PyTorch, on the same parameters, with a rival as its operator."""
        return core

    def expected(self, ours: Formula) -> Formula | None:
        """Our way to the rivals' result, or None if they compute something else."""
        return ours

    def limit(self, setting: Setting) -> Formula:
        """A function of the operands that our operator cannot hope to beat by much."""
        raise NotImplementedError


@dataclass(frozen=True)
class WindowCase(Case):
    """A case with a square sliding window, padded to keep the size."""

    kernel: int
    stride: int = 1
    dilation: int = 1

    @property
    def padding(self) -> int:
        return self.dilation * (self.kernel // 2)

    @property
    def window(self) -> dict[str, Any]:
        """The arguments that `conv2d` and its relatives share."""
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    @property
    def output_size(self) -> tuple[int, int]:
        spare = 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        return (self.height + spare) // self.stride + 1, (self.width + spare) // self.stride + 1

    def work(self) -> int:
        rows, columns = self.output_size
        return max(self.batch * self.channels * self.kernel**2 * rows * columns, super().work())
