"""What differs from one Linux, or one build of Python, to the next."""

import os

import pytest

import ilc
from ilc.runtime import machine
from tests.building import assert_same


def test_a_python_that_was_built_against_an_old_c_library(encoder, monkeypatch):
    for name in ("memfd_create", "MFD_CLOEXEC"):
        monkeypatch.delattr(os, name, raising=False)
    assert_same(ilc.load(encoder.path).run(encoder.feeds), encoder.expected)


def v1(quota, folder=""):
    return {f"{folder}cpu.cfs_quota_us": quota, f"{folder}cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("memberships", "kind", "top", "files", "threads"),
    [
        ("0::/", "cgroup2", "/", {"cpu.max": "300000 100000"}, 3),
        ("0::/", "cgroup2", "/", {"cpu.max": "max 100000"}, 8),
        ("0::/", "cgroup2", "/", {"cpu.max": "125000 50000"}, 2),
        ("0::/", "cgroup2", "/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", "cgroup2", "/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/", "cgroup2", "/", {"cpu.max": ""}, 8),
        ("0::/pod/a:b", "cgroup2", "/", {"pod/cpu.max": "200000 100000", "pod/a:b/cpu.max": "400000 100000"}, 2),
        ("0::/pod/a:b", "cgroup2", "/", {"pod/cpu.max": "max 100000", "pod/a:b/cpu.max": "400000 100000"}, 4),
        ("0::/pod/own", "cgroup2", "/", {"pod/other/cpu.max": "100000 100000"}, 8),
        ("0::/../outside", "cgroup2", "/", {"cpu.max": "100000 100000"}, 8),
        ("3:cpu,cpuacct:/docker/1\n2:cpuset:/\n0::/", "cgroup", "/docker/1", v1(350000), 3),
        ("3:cpu,cpuacct:/docker/1", "cgroup", "/docker/2", v1(100000), 8),
        ("1:cpu:/a/b", "cgroup", "/", v1(-1) | v1(500000, "a/") | v1(-1, "a/b/"), 5),
        ("1:cpu:/", "cgroup", "/", v1(-1), 8),
        (None, "cgroup2", "/", {}, 8),
    ],
)
@pytest.mark.linux
def test_the_default_threads_keep_to_a_cpu_quota(memberships, kind, top, files, threads, tmp_path, monkeypatch):
    mount = str(tmp_path / "the groups").replace(" ", "\\040")
    files = {f"the groups/{name}": text for name, text in files.items()} | {
        "mountinfo": f"2 1 8:1 / / rw - ext4 /dev/sda rw\n3 2 0:9 {top} {mount} rw shared:4 - {kind} none rw,cpu",
        **({"cgroup": memberships} if memberships else {}),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8))
    assert machine.usable_cores() == threads
