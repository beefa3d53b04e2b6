"""Finds users' modules, keeps those of one name apart, and lets them be imported afresh.

Python has one table of modules for all threads. So two directories can share the server's process only if their
modules' names differ, and a reload has to take the old modules out of that table first.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_changed = threading.Condition()
_importing: set[int] = set()
_begun = 0


def _names_in(directory: str) -> set[str]:
    """What `import NAME` would find there."""
    root = Path(directory)
    modules = {path.stem for path in root.glob("*.py")}
    packages = {path.parent.name for path in root.glob("*/*.py")}
    return {name for name in modules | packages if name.isidentifier() and not name.startswith(("__", "batchloom_"))}


def _is_from(directory: str, name: str, module: ModuleType | None) -> bool:
    top = os.path.join(directory, name.partition(".")[0])
    places = [getattr(module, "__file__", None) or "", *vars(module).get("__path__", ())] if module else []
    return any(place in (top, top + ".py") or place.startswith(top + os.sep) for place in places)


def _is_compiled(module: ModuleType) -> bool:
    return isinstance(vars(module).get("__loader__"), importlib.machinery.ExtensionFileLoader)


def _is_shadowed(directory: str, module_name: str) -> bool:
    """Whether the directory has this module, but another of its name has been imported."""
    top = module_name.partition(".")[0]
    is_there = any(os.path.isfile(os.path.join(directory, path)) for path in (f"{top}.py", f"{top}/__init__.py"))
    return is_there and top in sys.modules and not _is_from(directory, top, sys.modules[top])


def _import_beside_others(name: str) -> ModuleType:
    """Some large libraries fail if two threads import them at once, so an import that fails in company is repeated."""
    global _begun
    with _changed:
        _begun += 1
        turn, had_company = _begun, bool(_importing)
        _importing.add(turn)
    try:
        return importlib.import_module(name)
    except Exception:
        if not had_company and _begun == turn:
            raise
    finally:
        with _changed:
            _importing.remove(turn)
            _changed.notify_all()
    with _changed:
        _changed.wait_for(lambda: not _importing)
        return importlib.import_module(name)


def resolve(target: str, directory: str, *, is_private: bool) -> Any:
    """module:attribute. With `is_private`, a module in the directory is run again, to have globals of its own."""
    name, _, attribute = target.partition(":")
    directory = os.path.abspath(directory)
    with _changed:  # Neither step is safe from two threads at once.
        if directory not in sys.path[:1]:
            sys.path.insert(0, directory)
        importlib.invalidate_caches()
    if _is_shadowed(directory, name):
        raise ImportError(
            f"the module name {name.partition('.')[0]!r} is taken by {sys.modules[name.partition('.')[0]]}"
        )
    module = _import_beside_others(name)
    if is_private and _is_from(directory, name, module) and module.__spec__ and module.__spec__.loader:
        loader, module = module.__spec__.loader, importlib.util.module_from_spec(module.__spec__)
        loader.exec_module(module)
    return functools.reduce(getattr, attribute.split("."), module)


class ModuleScope:
    """The directories that one set of ops imports from, in the server's own process."""

    def __init__(self) -> None:
        self._modules_before = set(sys.modules)
        self._path_before = list(sys.path)
        self._names: dict[str, set[str]] = {}

    def claim(self, target: str, directory: str) -> bool:
        """False if this op's modules could be mistaken for others, so that it needs a process of its own."""
        directory = os.path.abspath(directory)
        if directory not in self._names:
            names = _names_in(directory)
            if any(names & other for other in self._names.values()) or _is_shadowed(
                directory, target.partition(":")[0]
            ):
                return False
            self._names[directory] = names
        return True

    def withdraw(self) -> Callable[[], None]:
        """Forget what was imported from the directories, and return a way to undo that. Loaded ops keep working."""
        path, taken = list(sys.path), {}
        for name, module in list(sys.modules.items()):
            for directory, names in self._names.items():
                is_ours = name.partition(".")[0] in names and name not in self._modules_before
                with contextlib.suppress(KeyError):  # A namespace package whose parent has gone.
                    if is_ours and _is_from(directory, name, module):
                        taken[name] = module
        # Compiled code cannot be loaded twice, so a package that has any stays as it is.
        compiled = {name.partition(".")[0] for name, module in taken.items() if _is_compiled(module)}
        for name in taken:
            if name.partition(".")[0] not in compiled:
                del sys.modules[name]
        sys.path[:] = [entry for entry in self._path_before if entry in path] + [
            entry for entry in path if entry not in self._path_before and entry not in self._names
        ]

        def restore() -> None:
            sys.modules.update(taken)
            sys.path[:] = path

        return restore
