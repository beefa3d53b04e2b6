"""Compiles entry points into a self-contained object file.

`python -m batchloom_server.ops.kernels.native.build CPU SHARE SHARES` writes one share of them to standard output.
"""

import gc
import inspect
import sys
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.core import codegen

from ..loader import target_machine
from .entry_points import ENTRY_POINTS

_C_LIBRARY = {"malloc", "calloc", "free", "pread"}


def build(cpu: str, names: list[str]) -> bytes:
    machine = target_machine(cpu)
    module = _link_entry_points(names)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    # The loops that matter are written in vectors already, and these would only lengthen the build.
    tuning.loop_vectorization = tuning.loop_unrolling = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    _check_self_contained(module)
    return bytes(machine.emit_object(module))


def _link_entry_points(names: list[str]) -> Any:
    module = llvm.parse_assembly("")
    for name in names:
        function = ENTRY_POINTS[name]
        parameters = inspect.signature(function).parameters.values()
        arguments = [types.int64 if one.annotation is int else types.CPointer(types.int8) for one in parameters]
        compiled = numba.cfunc(types.int64(*arguments), error_model="numpy", _nrt=False)(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = name
        # With everything else private, the optimiser can see that nothing raises and drop numba's error handling.
        for symbol in (*part.functions, *part.global_variables):
            if not symbol.is_declaration and symbol.name != name:
                symbol.linkage = "internal"
        module.link_in(part)
    return module


def _check_self_contained(module: Any) -> None:
    """LLVM would abort the server on loading code that needs a symbol from numba's runtime."""
    needed = {symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration}
    if missing := {name for name in needed - _C_LIBRARY if not name.startswith("llvm.")}:
        raise RuntimeError(f"a kernel can raise or allocate, so it needs {sorted(missing)}")


def main(cpu: str, share: str, shares: str) -> None:
    gc.disable()  # numba makes many objects, and this process is about to end
    # Nothing is run here, so numba need not generate its own machine code for each function. Should these private
    # hooks go away, the build is only slower.
    codegen.JITCodeLibrary._finalize_specific = codegen.JITCPUCodegen.set_env = lambda *_: None
    sys.stdout.buffer.write(build(cpu, list(ENTRY_POINTS)[int(share) :: int(shares)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
