"""The cache of kernels and engines: many processes, cut files, and a disk that refuses."""

import os
import resource
import subprocess
import sys

import pytest

from detectd_plugins import cache

MAKER = """
import sys, time
from detectd_plugins.cache import cached

def make():
    print("made", end=" ")
    time.sleep(0.5)
    return b"engine" * 1000

print(len(cached("engines/a", make)))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(**options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", MAKER], env=os.environ, **pipes, **options)


def test_of_several_processes_that_want_an_entry_one_makes_it():
    processes = [start() for _ in range(3)]
    outputs = sorted(process.communicate()[0].strip() for process in processes)
    assert outputs == ["6000", "6000", "made 6000"]


def test_a_cut_entry_is_made_again(folder):
    cache.write("a", b"first")
    assert cache.cached("a", lambda: b"second") == b"first"
    (folder / "a").write_bytes((folder / "a").read_bytes()[:-1])
    assert cache.cached("a", lambda: b"second") == cache.read("a") == b"second"


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder, caplog):
    folder.write_text("a file, which not even root can write into")
    assert cache.cached("engines/a", lambda: b"made") == b"made"
    assert "DETECTD_CACHE_DIR" in caplog.text


def test_a_write_that_runs_out_of_room_leaves_nothing_behind(folder):
    process = start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    output, warning = process.communicate()
    assert output.strip() == "made 6000" and "free space" in warning
    assert [path for path in (folder / "engines").iterdir() if path.suffix != ".lock"] == []


def test_a_kernel_is_compiled_again_when_a_header_of_its_header_changes(folder, tmp_path):
    cuda = pytest.importorskip("detectd_plugins.cuda", reason="needs NVRTC, from the cuda extra")
    source = tmp_path / "kernel.cu"
    source.write_text('#include "outer.cuh"\n__global__ void write(int* x) { *x = VALUE; }')
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"')
    cubins = set()
    for value in (1, 2):
        (tmp_path / "inner.cuh").write_text(f"#define VALUE {value}")
        cubins.add(cuda.compile_cubin(source, 90))
    assert len(cubins) == 2
