"""Registration and autograd, written once for every operator and backend."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from adaconv.runtime import backend
from adaconv.runtime.cpu.memory import LARGE_BYTES, with_huge_pages
from adaconv.runtime.cpu.replay import Replays
from adaconv.runtime.eager import is_plain_eager
from adaconv.runtime.flops import register_flops
from adaconv.runtime.tensors import cast, compute_dtype

_LIBRARY = torch.library.Library("adaconv", "DEF")
_KERNEL_MODULES = {"numba": "cpu", "triton": "gpu"}

Gradients = Sequence[Tensor | None]


class Operator:
    """Registers `adaconv::<name>` and `adaconv::<name>_backward`.

    Every callback takes the operator's arguments: its tensors, `input` first, then its options.
    The modules `cpu` and `gpu` of `package` hold the kernels, and are imported on first use::

        forward(output, *arguments)
        backward(gradients, grad_output, *arguments)

    They fill the dense, uninitialised `output` or `gradients` (None where not wanted), and never
    see an empty tensor. CPU kernels get every tensor in the compute dtype, GPU kernels as it is.
    So do CPU kernels whose module has a `keeps_dtypes(*arguments)` that returns true.

    Args:
        tensors: the tensor arguments, in schema syntax.
        options: the other arguments, in schema syntax.
        reference: the definition, in differentiable PyTorch. It also serves higher and
            forward-mode derivatives, `torch.func`, and ONNX.
        allocate: returns the empty output, in `input`'s dtype.
        multiply_adds: the work per output element, from the arguments with shapes for tensors.
        validate: checks of sizes that need real tensors, not traced ones.
        validate_values: checks that read the tensors.
        onnx: replaces the reference in ONNX graphs.
    """

    def __init__(
        self,
        name: str,
        *,
        package: str,
        tensors: Sequence[str],
        options: Sequence[str],
        reference: Callable[..., Tensor],
        allocate: Callable[..., Tensor],
        multiply_adds: Callable[..., float],
        validate: Callable[..., None],
        validate_values: Callable[..., None] | None = None,
        onnx: Callable[..., Tensor] | None = None,
    ) -> None:
        self.package = package
        self.tensor_count = len(tensors)
        self.reference = reference
        self.allocate = allocate
        self.validate, self.validate_values = validate, validate_values
        self.replays = Replays()
        self.onnx = onnx or reference

        arguments = ", ".join([*tensors, *options, "str backend"])
        gradients = ", ".join(["Tensor"] * len(tensors))
        _LIBRARY.define(f"{name}({arguments}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.define(
            f"{name}_backward(Tensor grad_output, bool[] wanted, {arguments}) -> ({gradients})",
            tags=torch.Tag.pt2_compliant_tag,
        )
        self.forward_op = getattr(torch.ops.adaconv, name).default
        self.backward_op = getattr(torch.ops.adaconv, f"{name}_backward").default
        # Profilers show the class name as the graph node's.
        self.function: Any = type(name, (_Function,), {})

        _LIBRARY.impl(name, self._forward, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, partial(self._differentiate, self._below_autograd), "Autograd")
        _LIBRARY.impl(name, self._decompose, "FuncTorchBatchedDecomposition")
        _LIBRARY.impl(f"{name}_backward", self._backward, "CompositeExplicitAutograd")
        torch.library.register_fake(self.forward_op, lambda *a: allocate(*a[:-1]), lib=_LIBRARY)
        torch.library.register_fake(self.backward_op, self._allocate_gradients, lib=_LIBRARY)
        register_flops(name, multiply_adds)

    def __call__(self, *arguments: Any) -> Tensor:
        if _skips_dispatcher(arguments[: self.tensor_count]):
            return self._differentiate(self._replay, *arguments, backend.request.name)
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            return self._evaluate(self.onnx, arguments)
        return self.forward_op(*arguments, backend.request.name)

    def _evaluate(self, formula: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
        """Run a PyTorch formula in the compute dtype, whatever autocast would choose."""
        input = arguments[0]
        device = input.device.type
        autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocasts else nullcontext():
            return cast(formula(*self._widen(arguments, cast)), input.dtype)

    def _widen(self, arguments: Sequence[Any], convert: Callable[..., Tensor]) -> list[Any]:
        dtype = compute_dtype(arguments[0])
        widened = list(arguments)
        for index in range(self.tensor_count):
            if widened[index] is not None:
                widened[index] = convert(widened[index], dtype)
        return widened

    def _decompose(self, *arguments: Any) -> Tensor:
        return self._evaluate(self.reference, arguments[:-1])

    def _differentiate(self, forward: Callable[..., Tensor], *call: Any) -> Tensor:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._decompose(*call)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*call[: self.tensor_count]):
            return self.function.apply(self, forward, *call)
        return forward(*call)

    def _below_autograd(self, *call: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return self.forward_op(*call)

    def _replay(self, *call: Any) -> Tensor:
        tensors = call[: self.tensor_count]
        if not tensors[0].is_cpu:
            return self._forward(*call)
        key = self.replays.key(tensors, call[self.tensor_count :])
        if (replay := self.replays.known.get(key)) is None:
            if key in self.replays.known:
                return self._forward(*call)
            return self.replays.record(key, tensors, lambda: self._forward(*call))
        if self.validate_values:
            self.validate_values(*call[:-1])
        return replay(tensors)

    def _forward(self, *call: Any) -> Tensor:
        arguments, name = call[:-1], backend.resolve(call[-1], call[0])
        self.validate(*arguments)
        if self.validate_values:
            self.validate_values(*arguments)
        output = with_huge_pages(self.allocate(*arguments))
        if output.numel() == 0:
            return output
        if name == "reference":
            return output.copy_(self._evaluate(self.reference, arguments))
        kernels = _kernels(self.package, name)
        if self._takes_as_is(kernels, name, arguments):
            kernels.forward(output, *arguments)
            return output
        result = _in_dtype(output, compute_dtype(output))
        kernels.forward(result, *self._widen(arguments, _cast_for_kernel))
        return output if result is output else output.copy_(result)

    def _takes_as_is(self, kernels: ModuleType, name: str, arguments: Sequence[Any]) -> bool:
        dtype = compute_dtype(arguments[0])
        for tensor in arguments[: self.tensor_count]:
            if tensor is not None and tensor.dtype != dtype:
                keeps_dtypes = getattr(kernels, "keeps_dtypes", None)
                return name == "triton" or (keeps_dtypes is not None and keeps_dtypes(*arguments))
        return True

    def _allocate_gradients(
        self, grad_output: Tensor, wanted: Sequence[bool], *arguments: Any
    ) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty_like(tensor) if want else grad_output.new_empty(0)
            for tensor, want in zip(arguments, wanted, strict=False)
        )

    def _backward(
        self, grad_output: Tensor, wanted: Sequence[bool], *call: Any
    ) -> tuple[Tensor, ...]:
        arguments, name = call[:-1], backend.resolve(call[-1], call[0])
        allocated = self._allocate_gradients(grad_output, wanted, *arguments)
        if grad_output.numel() == 0:
            return tuple(gradient.zero_() for gradient in allocated)
        gradients = _select([with_huge_pages(each) for each in allocated], wanted)
        kernels = _kernels(self.package, name)
        if self._takes_as_is(kernels, name, arguments):
            kernels.backward(gradients, grad_output, *arguments)
            return allocated
        dtype = compute_dtype(arguments[0])
        results = [None if each is None else _in_dtype(each, dtype) for each in gradients]
        widened = self._widen(arguments, _cast_for_kernel)
        kernels.backward(results, _cast_for_kernel(grad_output, dtype), *widened)
        for gradient, result in zip(allocated, results, strict=True):
            if result is not None and result is not gradient:
                gradient.copy_(result)
        return allocated

    def gradients(self, grad_output: Tensor, wanted: Sequence[bool], *call: Any) -> Gradients:
        """Return the wanted gradients: from a kernel unless they must be differentiable."""
        differentiable = torch.is_grad_enabled()
        uses_kernel = call[0].is_meta or backend.resolve(call[-1], call[0]) != "reference"
        if uses_kernel and not differentiable and forward_ad._current_level < 0:
            direct = _skips_dispatcher((grad_output, *call[: self.tensor_count]))
            backward = self._backward if direct else self.backward_op
            return _select(backward(grad_output, wanted, *call), wanted)
        arguments = list(call[:-1])
        chosen = [index for index, want in enumerate(wanted) if want]
        with torch.enable_grad():
            # Fresh aliases give partial derivatives where one argument was computed from another.
            for index in chosen:
                alias = call[index].view_as(call[index]) if differentiable else call[index].detach()
                arguments[index] = alias.requires_grad_()
            output = self._evaluate(self.reference, arguments)
        found = iter(
            torch.autograd.grad(
                output,
                [arguments[index] for index in chosen],
                grad_output,
                create_graph=differentiable,
                materialize_grads=True,
            )
        )
        return [next(found) if want else None for want in wanted]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, forward: Callable[..., Tensor], *call: Any) -> Tensor:
        ctx.operator = operator
        ctx.options = call[operator.tensor_count :]
        ctx.save_for_backward(*call[: operator.tensor_count])
        return forward(*call)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2 : 2 + len(tensors)]
        gradients = ctx.operator.gradients(grad_output, wanted, *tensors, *ctx.options)
        return None, None, *gradients, *[None] * len(ctx.options)


@cache
def _kernels(package: str, backend_name: str) -> ModuleType:
    return import_module(f"{package}.{_KERNEL_MODULES[backend_name]}")


def _skips_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """The two trips through it take as long as a small call. A profiler needs them to see one."""
    return is_plain_eager(tensors) and not torch.autograd._profiler_enabled()


def _select(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    return [each if want else None for each, want in zip(gradients, wanted, strict=True)]


def _cast_for_kernel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`cast`, into huge pages where those repay a second call to PyTorch."""
    if tensor.dtype == dtype or tensor.numel() * dtype.itemsize < LARGE_BYTES:
        return cast(tensor, dtype)
    return _in_dtype(tensor, dtype).copy_(tensor)


def _in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Somewhere to compute `result` in `dtype`: itself if it can be."""
    if result.dtype == dtype:
        return result
    return with_huge_pages(torch.empty_like(result, dtype=dtype))
