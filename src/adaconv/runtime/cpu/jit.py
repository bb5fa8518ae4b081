"""Decorators for the functions that kernels call.

Numba would optimise and assemble each function by itself, then again inside every caller. Here that
happens once, for the whole kernel, which compiles several times faster.
"""

from types import SimpleNamespace
from typing import Any

import numba.extending
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# An intrinsic's first parameter is Numba's, which type checkers would expect from callers.
intrinsic: Any = numba.extending.intrinsic

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


class _LinkOnlyLibrary(JITCodeLibrary):
    attribute = "alwaysinline"

    @property
    def codegen(self) -> Any:
        # Numba asks for this only to patch the machine code, of which there is none.
        return SimpleNamespace(set_env=lambda name, environment: None)

    def add_ir_module(self, ir_module: Any) -> None:
        for function in ir_module.functions:
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add(self.attribute)
        super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _decorator(attribute: str) -> Any:
    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
            library.attribute = attribute
            self.state.library = library
            return super().compile_extra(function)

    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}
    return numba.njit(pipeline_class=Pipeline, **options)


inline = _decorator("alwaysinline")
# For a large function with several callers. Its name must say what it does in every kernel, so it
# cannot be a closure over a kernel's constants.
routine = _decorator("noinline")
