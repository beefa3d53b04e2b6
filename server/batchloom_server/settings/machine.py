"""The cores and memory that this process may use, which in a container are less than the host's."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    """Infinite where nothing sets one."""

    cores: float
    memory_bytes: float


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, whose limits bind it too.

    A container may be told its path on the host while its own group is mounted at the top, which this also reaches.
    """
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)$", _text(root / "proc/self/cgroup")):
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # Version 2 names no controllers.
        group = Path(path)
        yield from (mount / each for each in (group, *group.parents))


@functools.cache
def cgroup_limits(root: Path = Path("/")) -> Limits:
    """Reads cgroups of version 1 and 2. They write "max" or -1 for no limit."""
    cores = memory = math.inf
    for group in _groups(root, "cpu"):
        text = _text(group / "cpu.max") or _text(group / "cpu.cfs_quota_us") + _text(group / "cpu.cfs_period_us")
        match text.split():
            case [quota, period] if quota.isdigit():
                cores = min(cores, int(quota) / int(period))
    for group in _groups(root, "memory"):
        match (_text(group / "memory.max") or _text(group / "memory.limit_in_bytes")).split():
            case [limit] if limit.isdigit():
                memory = min(memory, int(limit))
    return Limits(cores, memory)


def visible_cores() -> int:
    """What libraries size their thread pools by. It ignores a CPU quota."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    return math.ceil(min(visible_cores(), cgroup_limits().cores))


def fit_thread_pools_to_quota() -> None:
    """OpenBLAS and PyTorch start a thread for each of the host's cores, which a quota then throttles all at once.

    They read this variable when they are imported.
    """
    if usable_cores() < visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))


def share_of_memory(fraction: float, most: int) -> int:
    return int(min(most, cgroup_limits().memory_bytes * fraction))
