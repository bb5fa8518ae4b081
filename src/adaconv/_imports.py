"""Registering with another library without being the one to import it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback` with the module: now if it is loaded, otherwise right after its import."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(callback)


class _Watcher:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                for callback in _waiting[name]:
                    callback(module)

            spec.loader.exec_module = execute_and_call
        return spec


sys.meta_path.insert(0, _Watcher())
