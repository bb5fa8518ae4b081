"""Replacing a model's convolutions."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from adaconv.conversion import surgery
from adaconv.conversion.builders import BUILDERS, KEEP_WEIGHTS
from adaconv.conversion.padding import PLAIN_CONVOLUTIONS
from adaconv.nn import ShapeConv2d

Selection = str | Sequence[str] | Callable[[str, nn.Module], bool] | None


def convert(model: nn.Module, kind: str, select: Selection = None, **options: Any) -> nn.Module:
    """Replace `model`'s spatial convolutions in place, and return it.

    Each new layer keeps the old one's device, dtype, mode and hooks, and is frozen if that was.
    One warning names the convolutions that do not fit, with the reasons.

    Args:
        kind: `"deform"` and `"shape"` keep the weights, and at first the model's output.
            `"involution"` and `"box"` start from new weights.
        select: name patterns such as `"layer4"` or `"layer[34].*.conv2"`, which also cover the
            modules below them, or a function of a convolution's name and module. All by default.
        options: for `"deform"`, `modulated` and `deform_groups`. For `"involution"`,
            `kernel_size` and `Involution2d`'s keyword arguments. For `"box"`, `num_filters`,
            `max_input_h`, `max_input_w` and `BoxConv2d`'s other arguments.
    """
    if kind not in BUILDERS:
        raise ValueError(f"kind must be one of {tuple(BUILDERS)}; got {kind!r}")
    owners = Counter[Tensor](
        p for module in model.modules() for p in module.parameters(recurse=False)
    )
    replacements: dict[nn.Module, nn.Module] = {}
    skipped = defaultdict(list)
    for conv, name in _choose(model, select).items():
        if kind == "shape" and isinstance(conv, ShapeConv2d):
            continue
        try:
            _check_replaceable(conv)
            if kind not in KEEP_WEIGHTS and owners[conv.weight] > 1:
                raise ValueError("its weight is shared with another layer")
            replacements[conv] = BUILDERS[kind](conv, **options)
        except ValueError as reason:
            skipped[str(reason)].append(name or "the model itself")
    if skipped:
        lines = [f"\n  {', '.join(names)}: {reason}" for reason, names in skipped.items()]
        counts = f"replaced {len(replacements)} and skipped {sum(map(len, skipped.values()))}"
        warnings.warn(f"convert to {kind!r} {counts}:{''.join(lines)}", stacklevel=2)
    return surgery.replace(model, replacements)


def _choose(model: nn.Module, select: Selection) -> dict[nn.Conv2d, str]:
    """The selected convolutions. A 1x1 is among them only if the user meant it in particular."""
    convs = [(n, m) for n, m in surgery.outer_modules(model) if isinstance(m, nn.Conv2d)]
    if select is None:
        return {conv: name for name, conv in convs if _is_spatial(conv)}
    chosen: dict[nn.Conv2d, str] = {}
    for rule in [select] if isinstance(select, str) or callable(select) else select:
        matches = {conv: name for name, conv in convs if _matches(rule, name, conv)}
        if not matches:
            examples = ", ".join(name for name, _ in convs[:5])
            raise ValueError(f"select={rule!r} matches no nn.Conv2d; the first are: {examples}")
        chosen |= {conv: name for conv, name in matches.items() if _is_spatial(conv)} or matches
    return chosen


def _matches(rule: str | Callable[[str, nn.Module], bool], name: str, conv: nn.Conv2d) -> bool:
    if callable(rule):
        return rule(name, conv)
    return fnmatchcase(name, rule) or fnmatchcase(name, f"{rule}.*")


def _is_spatial(conv: nn.Conv2d) -> bool:
    return max(conv.kernel_size) > 1


def _check_replaceable(conv: nn.Conv2d) -> None:
    if not _is_spatial(conv):
        raise ValueError("its kernel is 1x1")
    if (code := surgery.computes_as(conv)) not in PLAIN_CONVOLUTIONS:
        raise ValueError(f"it has its own computation ({code})")
    if conv._parameters.get("weight") is None:
        raise ValueError("its weight is computed, by a parametrisation or by pruning")
    if nn.parameter.is_lazy(conv.weight):
        raise ValueError("it is lazy and has not run yet")
    if extra := conv.state_dict().keys() - {"weight", "bias"}:
        raise ValueError(f"it holds more than a weight and a bias ({', '.join(sorted(extra))})")
