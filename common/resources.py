"""How much of the machine this process may use, within a container's limits."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MFD_CLOEXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)

_CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_files(controller: str, *names: str) -> Iterator[list[str]]:
    """The words of these files together, for this process's group and each above it. Version 2 has controller ""."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            for group in Path(path.lstrip("/")), *Path(path.lstrip("/")).parents:
                folder = _CGROUPS / controller / group
                if all((folder / name).exists() for name in names):
                    yield [word for name in names for word in (folder / name).read_text().split()]


def usable_cores() -> int:
    limits = *_cgroup_files("", "cpu.max"), *_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    quotas = [int(quota) / int(period) for quota, period in limits if quota.isdigit()]
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *quotas])))


def cpu_ticks(pid: int) -> int:
    """The time that a process has run for, in all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return int(fields[11]) + int(fields[12])


def free_memory() -> int:
    """Cached files count as free, even mapped ones."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    available = next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))
    for controller, limit_file, counter in ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"):
        for limit, *usage in _cgroup_files(controller, limit_file, "memory.stat"):
            if limit.isdigit():
                available = min(
                    available, int(limit) - int(dict(zip(usage[::2], usage[1::2], strict=True)).get(counter, 0))
                )
    return available


def memory_file(name: str) -> int:
    """A memfd. Portable builds of Python, such as the ones that uv installs, may lack `os.memfd_create`."""
    descriptor: int = _LIBC.memfd_create(f"splitserve-{name}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def advise_huge_pages(memory: mmap.mmap) -> None:
    """Streaming through small pages spends much of its time on address translation."""
    with contextlib.suppress(OSError):  # a kernel may be built without them
        memory.madvise(mmap.MADV_HUGEPAGE)


def keep_freed_memory() -> None:
    """By default, glibc returns each frame's buffers to the system, and faulting them in again doubles its cost."""
    for setting, size in (_M_TRIM_THRESHOLD, 64 << 20), (_M_TOP_PAD, 16 << 20), (_M_MMAP_THRESHOLD, 4 << 20):
        _LIBC.mallopt(setting, size)
