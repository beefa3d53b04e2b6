"""The kernels' machine code on disk.

A cache file is code that the server will run, so it is used only if nobody untrusted could have written it and its
checksum holds. Reading needs no write access, and no failure here is fatal: the caller can always compile.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_PACKAGE = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def file_name(*toolchain: str) -> str:
    """A name that changes with any source file of this package and with any part of `toolchain`."""
    digest = hashlib.sha256(repr(toolchain).encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return f"kernels-{digest.hexdigest()[:32]}.bin"


def read(name: str) -> bytes | None:
    """The first sound copy of the code stored under `name`."""
    for directory in _directories():
        with contextlib.suppress(OSError):
            if not _trusted(directory.stat()):
                continue
            with (directory / name).open("rb") as file:
                # The open file is checked too, because the directory could have been swapped in the meantime.
                if _trusted(os.fstat(file.fileno())):
                    checksum, code = file.read(_CHECKSUM_BYTES), file.read()
                    if checksum == _checksum(name, code):
                        return code
    return None


def write(name: str, code: bytes) -> bool:
    """Store `code` in the first directory that is trusted and writable, and say whether there was one."""
    for directory in _directories():
        with contextlib.suppress(OSError):
            directory.mkdir(mode=0o755, parents=True, exist_ok=True)
            if _trusted(directory.stat()):
                _write_atomically(directory / name, _checksum(name, code) + code)
                return True
    return False


def _directories() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "batchloom")]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # A user with no home directory leaves "~" unexpanded.
    return [_PACKAGE / "__pycache__", *([user_cache / "batchloom"] if user_cache.is_absolute() else [])]


def _trusted(status: os.stat_result) -> bool:
    # Whoever owns the package could as well edit its source.
    owners = (0, os.geteuid(), _PACKAGE.stat().st_uid)
    return status.st_uid in owners and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(temporary, 0o644)  # an image is built by one user and run by another
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
