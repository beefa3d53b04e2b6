"""Brings the kernels' machine code into this process, from the cache or else from the compiler.

numba runs only in child processes, which hand back object files. The server is spared numba's import time and
memory, and is the same size after a cold start as after a warm one.
"""

import ctypes
import importlib.metadata
import logging
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm

from . import cache
from .layout import ELEMENT_BYTES

logger = logging.getLogger(__name__)

_MOST_COMPILERS = 2  # each takes more memory than the idle server
_X86_64_V3_FEATURES = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2", "xsave")


class Library:
    """The entry points of `native.entry_points`."""

    def __init__(self, code: bytes, cpu: str) -> None:
        # The engine owns the memory that the code runs from.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(cpu))
        for object_file in marshal.loads(code):
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()
        holding_gil, without_gil = ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE
        array, number = ctypes.py_object, ctypes.c_int64
        self.count_top_k = self._bind("count_top_k", holding_gil, array, array)
        self.count_segments = self._bind("count_segments", holding_gil, number, *[array] * 4)
        self.read_parts = self._bind("read_parts", without_gil, number, array, number, array)
        self.top_k = {size: self._bind(f"top_k_{size}", without_gil, *[array] * 5) for size in ELEMENT_BYTES}
        self.segment_max = {
            size: self._bind(f"segment_max_{size}", without_gil, number, *[array] * 7) for size in ELEMENT_BYTES
        }

    def _bind(self, name: str, convention: Callable[..., Any], *parameters: type) -> Callable[..., int]:
        prototype = convention(ctypes.c_int64, *parameters)
        function: Callable[..., int] = prototype(self._engine.get_function_address(name))
        return function


_library: Library | None = None
_loading = threading.Lock()


def library() -> Library:
    """The process's one copy of the kernels, loaded on first use."""
    global _library
    if _library is None:
        with _loading:
            if _library is None:
                cpu = _target_cpu()
                _library = Library(_machine_code(cpu), cpu)
    return _library


def is_loaded() -> bool:
    return _library is not None


def target_machine(cpu: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu=cpu, opt=2, jit=True)


def _target_cpu() -> str:
    """A family of CPUs rather than this very model, so that code compiled on one machine serves on another."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return "generic"
    features = llvm.get_host_cpu_features()
    return "x86-64-v3" if all(features.get(name) for name in _X86_64_V3_FEATURES) else "x86-64"


def _machine_code(cpu: str) -> bytes:
    versions = [importlib.metadata.version(package) for package in ("numba", "llvmlite")]
    name = cache.file_name(cpu, llvm.get_process_triple(), sys.implementation.cache_tag, sys.abiflags, *versions)
    code = cache.read(name)
    if code is None:
        logger.info("compiling the kernels for %s", cpu)
        code = _compile(cpu)
        if not cache.write(name, code):
            logger.warning("every start will compile the kernels: set NUMBA_CACHE_DIR to a private, writable directory")
    return code


def _compile(cpu: str) -> bytes:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shares = min(cores, _MOST_COMPILERS)
    with ThreadPoolExecutor(shares) as pool:
        return marshal.dumps(list(pool.map(lambda share: _run_compiler(cpu, share, shares), range(shares))))


def _run_compiler(cpu: str, share: int, shares: int) -> bytes:
    # numba settings meant for the user's own code, such as NUMBA_DISABLE_JIT, must not shape ours.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    # The build optimises once, at the end, which is much quicker than numba's doing so for every function.
    environment |= {"NUMBA_OPT": "0", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", f"{__package__}.native.build", cpu, str(share), str(shares)]
    child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if child.returncode:
        raise RuntimeError(f"the kernels' compiler exited with {child.returncode}:\n{child.stderr.decode()}")
    return child.stdout
