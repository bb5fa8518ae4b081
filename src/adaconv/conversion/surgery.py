"""Recognising modules and swapping them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from adaconv.nn.base import Layer

# PyTorch has no public way to read a module's hooks.
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


def computes_as(module: nn.Module) -> str:
    """Name the code that runs `module`, as `<library>.<class>`, without importing that library.

    A subclass that keeps its parent's computation has its parent's name.
    """
    if "forward" in vars(module):
        return "a forward set on the instance"
    owner = next(
        each for each in type(module).__mro__ if {"forward", "_conv_forward"} & vars(each).keys()
    )
    return f"{owner.__module__.partition('.')[0]}.{owner.__name__}"


def outer_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield every module under each of its names, except the parts of this library's layers."""
    modules = list(model.named_modules(remove_duplicate=False))
    parts = {part for _, m in modules if isinstance(m, Layer) for part in list(m.modules())[1:]}
    return ((name, module) for name, module in modules if module not in parts)


def conv_arguments(conv: nn.Conv2d) -> dict[str, Any]:
    """The constructor arguments of a weightless `nn.Conv2d` like `conv`."""
    names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
    arguments = {name: getattr(conv, name) for name in names.split()}
    return arguments | {"bias": conv.bias is not None}


def drop_hooks(module: nn.Module) -> None:
    """Stop anything from watching `module`'s calls."""
    for name in _CALL_HOOKS:
        getattr(module, name).clear()


def take_over(new: nn.Module, old: nn.Module) -> nn.Module:
    """Give `new` the mode and hooks of `old`. The hooks' handles still remove them."""
    for name in (*_CALL_HOOKS, *_HOOK_OPTIONS):
        setattr(new, name, getattr(old, name))
    return new.train(old.training)


def replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Put each replacement wherever its module is registered, and return the model."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)
