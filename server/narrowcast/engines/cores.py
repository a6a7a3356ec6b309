"""How many cores this process may keep busy, and what they can compute."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_limit = math.inf


def limit_cores(count: int | None) -> None:
    """For all that this process loads from now on, and gives no count of threads."""
    global _limit
    _limit = count or math.inf


def usable_cores() -> int:
    """The affinity mask's size, or the cgroup quota if smaller. Threads beyond a quota get throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(allowed, cgroup_quota(), _limit)))


def cgroup_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, on this process's cgroup or one above it. Infinite if none."""
    quotas = [math.inf]
    for folder in _cgroup_folders(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, version 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container may see its own group mounted as the top, which the walk upward reaches too.
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))


def cpu_name() -> str:
    return _cpu_facts().get("model name") or platform.machine()


def cpu_flags() -> frozenset[str]:
    """The instruction sets of an x86 CPU, by Linux's names. Empty elsewhere."""
    return frozenset(_cpu_facts().get("flags", "").split())


@cache
def _cpu_facts() -> dict[str, str]:
    pairs = (line.partition(":") for line in _lines(Path("/proc/cpuinfo")))
    return {key.strip(): value.strip() for key, _, value in pairs}


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []
