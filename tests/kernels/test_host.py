"""The limits of a control group, read from files laid out as Linux has them."""

import os

import pytest

from einquery_kernels.host import usable_cores, usable_memory

MACHINE = (64, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
VERSION_1 = "4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n2:cpuset:/other\n1:name=systemd:/\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, MACHINE),
        ("0::/\n", {}, MACHINE),
        ("0::/\n", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, MACHINE),
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": "5000\n"}, (3, 5000)),
        ("0::/\n", {"cpu.max": "10000 100000\n", "memory.max": f"{1 << 62}\n"}, (1, MACHINE[1])),
        ("0::/\n", {"cpu.max": "9900000 100000\n", "memory.max": ""}, MACHINE),
        (
            "0::/a/b:c\n",
            {"a/cpu.max": "4 1", "a/b:c/cpu.max": "2 1", "a/memory.max": "70", "a/b:c/memory.max": "90"},
            (2, 70),
        ),
        ("0::/a\n", {"b/cpu.max": "4 1", "b/memory.max": "70"}, MACHINE),
        (
            VERSION_1,
            {"cpu/cpu.cfs_quota_us": "800", "cpu/cpu.cfs_period_us": "100", "memory/memory.limit_in_bytes": "600"},
            (8, 600),
        ),
        (
            VERSION_1,
            {
                "cpu/docker/ab/cpu.cfs_quota_us": "-1",
                "cpu/docker/ab/cpu.cfs_period_us": "100",
                "memory/docker/ab/memory.limit_in_bytes": "300",
                "memory/other/memory.limit_in_bytes": "1",
            },
            (64, 300),
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == expected
