"""Where the kernels' machine code is kept, when it is trusted, and what a process that loads it pays."""

import logging
import os
import shutil
import subprocess
import sys

import pytest

from batchloom_server.ops import kernels
from batchloom_server.ops.kernels import cache, loader

NAME, CODE = "kernels-test.bin", b"machine code"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package for the cache to hash and to write beside, and an empty home directory."""
    copy = shutil.copytree(cache._PACKAGE, tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_PACKAGE", copy)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return copy


@pytest.fixture
def compilations(monkeypatch):
    """Stands in for the compiler, and lists the CPUs that it was asked to compile for."""
    asked = []
    monkeypatch.setattr(loader, "_compile", lambda cpu: asked.append(cpu) or CODE)
    return asked


def block(directory):
    """Makes a directory impossible to create, even for root."""
    directory.parent.mkdir(exist_ok=True)
    directory.touch()


def test_code_is_compiled_once_for_each_cpu_family(package, compilations):
    for cpu in ("x86-64-v3", "x86-64", "x86-64-v3", "x86-64"):
        assert loader._machine_code(cpu) == CODE
    assert compilations == ["x86-64-v3", "x86-64"]


def test_an_edit_to_any_source_file_changes_the_name(package):
    sources, names = list(package.rglob("*.py")), {cache.file_name()}
    for source in sources:
        source.write_text(source.read_text() + "\n")
        names.add(cache.file_name())
    assert len(names) == len(sources) + 1 > 10


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_corrupt_file_is_compiled_again_and_replaced(package, compilations, damage):
    loader._machine_code("cpu")
    (file,) = (package / "__pycache__").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert loader._machine_code("cpu") == loader._machine_code("cpu") == CODE
    assert len(compilations) == 2


def test_an_unwritable_install_falls_back_to_the_home_directory(package, tmp_path):
    block(package / "__pycache__")
    assert cache.write(NAME, CODE)
    assert (tmp_path / "home/.cache/batchloom" / NAME).exists()
    assert cache.read(NAME) == CODE


def test_with_nowhere_to_write_the_code_is_still_returned(package, tmp_path, compilations, caplog):
    block(package / "__pycache__")
    block(tmp_path / "home")
    with caplog.at_level(logging.WARNING):
        assert loader._machine_code("cpu") == CODE
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_a_chosen_directory_is_the_only_one_used(package, tmp_path, monkeypatch):
    cache.write(NAME, CODE)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    assert cache.read(NAME) is None
    cache.write(NAME, b"other code")
    assert cache.read(NAME) == b"other code"


@pytest.mark.parametrize(("path", "mode"), [("", 0o775), ("", 0o1777), (NAME, 0o664), (NAME, 0o646)])
def test_what_others_could_have_written_is_not_read(package, path, mode):
    cache.write(NAME, CODE)
    (package / "__pycache__" / path).chmod(mode)
    assert cache.read(NAME) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_is_not_read(package):
    cache.write(NAME, CODE)
    os.chown(package / "__pycache__" / NAME, package.stat().st_uid + 1, -1)
    assert cache.read(NAME) is None


def test_a_failed_compilation_raises_with_the_compilers_output(monkeypatch, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="a broken install"):
        loader._compile("x86-64")


def test_a_warm_start_runs_without_numba_or_a_compiler():
    kernels.warm_up()
    script = """
import subprocess, sys
import numpy as np
from batchloom_server.ops import kernels

subprocess.run = None
kernels.warm_up()
print(kernels.top_k(np.array([[1.0, 3.0, 2.0]]), np.array([2]))[1], "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1 2] False\n"
