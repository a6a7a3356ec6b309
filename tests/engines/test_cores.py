import math
import os
import subprocess
import sys

import pytest

from narrowcast.engines.cores import cgroup_quota

V1 = "3:cpuset:/\n2:cpu,cpuacct:/pod/box\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/box\n", {"pod/cpu.max": "100000 50000\n", "pod/box/cpu.max": "400000 100000\n"}, 2),
        ("0::/pod/box\n", {"other/cpu.max": "100000 100000\n"}, math.inf),
        (V1, v1("cpu,cpuacct/pod/box", "300000\n"), 3),
        (V1, v1("cpu,cpuacct", "50000\n"), 0.5),  # a container sees its own group as the top
        (V1, v1("cpu,cpuacct", "-1\n"), math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity on this system")
def test_affinity_counts():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from narrowcast.engines.cores import usable_cores; print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
