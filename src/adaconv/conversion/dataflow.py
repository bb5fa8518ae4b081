"""Which module feeds which, found by symbolic tracing and so without an example input."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from inspect import signature
from typing import Any

from torch import fx, nn

from adaconv.conversion import surgery
from adaconv.nn.base import Layer, has_hooks

_MAX_PATHS = 16
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def exclusive_pairs(scratch: nn.Module) -> list[tuple[str, str]]:
    """Name the modules `(a, b)` where on every path `a` feeds only `b`, and `b` reads only `a`.

    Tracing runs the model's code, so `scratch` must be a copy that may be spoiled.
    """
    names = {module: name for name, module in scratch.named_modules()}
    hooked = {module for module in names if has_hooks(module)}
    for module in names:
        surgery.drop_hooks(module)
    flow = _Flow(hooked)
    flow.record(scratch)
    pairs = []
    for source, (reader, *others) in flow.readers.items():
        if reader is not None and not others and flow.sources[reader] == {source}:
            pairs.append((source, reader))
    return [(names[a], names[b]) for a, b in pairs if not {a, b} & hooked]


class _Flow:
    """Each module's readers and sources. None stands for any code that is not a module."""

    def __init__(self, hooked: set[nn.Module]) -> None:
        self.hooked = hooked
        self.readers: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self.sources: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self.recorded: set[nn.Module] = set()
        self.traces: dict[nn.Module, list[fx.Graph]] = {}

    def record(self, module: nn.Module) -> None:
        """Note what happens inside `module`, whose caller is not known."""
        if module in self.recorded:
            return
        self.recorded.add(module)
        graphs = self.trace(module)
        for graph in graphs:
            self._read(module, graph)
        if not graphs:
            for child in _callable_children(module):
                self.readers[child].add(None)
                self.sources[child].add(None)
                self.record(child)

    def _read(self, root: nn.Module, graph: fx.Graph) -> None:
        nodes = graph.find_nodes(op="call_module")
        called = {node: root.get_submodule(node.target) for node in nodes}
        for node, module in called.items():
            self.readers[module].update(called.get(user) for user in node.users or [None])
            self.sources[module].update(called.get(each) for each in node.all_input_nodes)
            self.record(module)
        for node in graph.find_nodes(op="get_attr"):
            owner = root.get_submodule(node.target.rpartition(".")[0])
            self.readers[owner].add(None)
            self.sources[owner].add(None)

    def trace(self, module: nn.Module) -> list[fx.Graph]:
        """A graph for each path through `module`; none if it has no parts or cannot be traced."""
        if module not in self.traces:
            for child in module.children():
                self.trace(child)
            self.traces[module] = []
            if module._modules and not _is_atom(module):
                # The model's own code may fail on symbolic tensors in any way at all.
                with suppress(Exception):
                    self.traces[module] = self._paths(module)
        return self.traces[module]

    def _paths(self, module: nn.Module) -> list[fx.Graph]:
        parameters = signature(module.forward).parameters.values()
        absent = {each.name: None for each in parameters if each.default is None}
        pending: list[tuple[dict, list[bool]]] = [({}, [])]
        if absent:
            pending.append((absent, []))
        graphs = []
        for _ in range(_MAX_PATHS):
            arguments, given = pending.pop()
            tracer = _Tracer(self, given)
            try:
                graphs.append(tracer.trace(module, arguments))
            except (AssertionError, ValueError) as error:
                # A branch that refuses its input computes nothing.
                if isinstance(error, fx.proxy.TraceError) or not tracer.taken:
                    raise
            for index in range(len(given), len(tracer.taken)):
                pending.append((arguments, [*tracer.taken[:index], True]))
            if not pending:
                return graphs
        return []


class _Tracer(fx.Tracer):
    """Follows one path: the `given` answers to the first tests on tensors, then False."""

    proxy_buffer_attributes = True

    def __init__(self, flow: _Flow, given: list[bool]) -> None:
        super().__init__()
        self.flow, self.given = flow, given
        self.taken: list[bool] = []

    def to_bool(self, obj: Any) -> bool:
        step = len(self.taken)
        if step == _MAX_PATHS:
            raise fx.proxy.TraceError("too many branches")
        self.taken.append(step < len(self.given) and self.given[step])
        return self.taken[-1]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return len(self.flow.trace(m)) != 1 or m in self.flow.hooked


def _is_atom(module: nn.Module) -> bool:
    """Whether `module` is one step even if it has parts, such as its activation."""
    return isinstance(module, (Layer, nn.Conv2d)) or hasattr(module, "running_var")


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """What untraced code may call. It often steps through a Sequential to tap its outputs."""
    for child in module.children():
        stepped_through = type(child) is nn.Sequential and not isinstance(module, Layer)
        if isinstance(child, _CONTAINERS) or stepped_through:
            for member in child.children():
                yield from _callable_children(member) if type(member) in _CONTAINERS else [member]
        else:
            yield child
