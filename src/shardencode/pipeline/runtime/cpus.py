"""How many CPUs this process may keep busy."""

import contextlib
import math
import os
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """A container sees all of its node's CPUs, and is throttled when it goes over its cgroup's quota."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *filter(None, map(_quota, _cgroups(root)))])


def _cgroups(root: Path) -> list[Path]:
    """This process's own and those above it, of either version. In a container only the top one is there."""
    listed, folders = root / "proc/self/cgroup", []
    for line in listed.read_text().splitlines() if listed.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents)]
    return folders


def _quota(cgroup: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None
