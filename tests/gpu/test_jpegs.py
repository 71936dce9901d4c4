"""No answer may come from another request's pixels, whatever nvJPEG makes of a file."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from detectd.backends import open_backend
from detectd.backends.base import JOB, UNDECODED, BackendOptions, Decoder
from detectd.backends.jobs import as_jpeg
from detectd.images.header import read_header
from tests.gpu import jpegs
from tests.images.boxes import assert_agree
from tests.support import encode, photo, res10


@pytest.fixture(scope="module")
def backend():
    opened = open_backend(str(res10()), BackendOptions("tensorrt"))
    yield opened
    opened.close()


def jobs_for(files):
    payloads = [as_jpeg(file, read_header(file), 1 << 30) for file in files]
    return np.array([p.job(np.frombuffer(p.data, "u1").ctypes.data, 0.5) for p in payloads], JOB)


@pytest.mark.gpu
def test_every_whole_file_is_decoded_on_the_gpu(backend):
    files = jpegs.whole()
    outcome = backend.lanes[0].run(jobs_for(files.values()))
    assert [name for name, n in zip(files, outcome.counts, strict=True) if n == UNDECODED] == []
    assert Decoder.CPU not in outcome.decoders


@pytest.mark.gpu
def test_a_damaged_file_is_handed_back_and_its_neighbours_are_unharmed(backend):
    face = encode(photo("astronaut"))
    (expected,) = backend.lanes[0].run(jobs_for([face])).rows[:, :1].tolist()
    for name, file in jpegs.damaged().items():
        outcome = backend.lanes[0].run(jobs_for([face, file, face]))
        assert outcome.counts.tolist() == [1, UNDECODED, 1], name
        np.testing.assert_allclose(outcome.rows[[0, 2], :1], [expected] * 2, atol=0.002)


@pytest.mark.gpu
def test_the_cuda_decoder_takes_long_files_while_the_hardware_is_busy(backend):
    large = encode(photo("astronaut"), size=(1400, 1400), quality=95)
    jobs, lane = jobs_for([large, large[: len(large) // 2] + jpegs.END, large]), backend.lanes[0]
    expected = lane.run(jobs).rows[0, :1].tolist()
    lend = partial(backend.decoders.lend, jobs, backend.executor.stream)
    with backend.gpu.current(), lend(), lend():
        outcome = lane.run(jobs)
    assert set(outcome.decoders) == {Decoder.NVJPEG_CUDA}
    assert outcome.counts.tolist() == [1, UNDECODED, 1]
    assert_agree(outcome.rows[2, :1].tolist(), expected)


@pytest.mark.parametrize("arch", [75, 90, 120])
def test_the_image_kernels_compile_without_a_gpu(arch):
    cuda = pytest.importorskip("detectd_plugins.cuda", reason="needs NVRTC, from the cuda extra")
    from detectd.backends.tensorrt import preprocess
    from tests.gpu.test_engine_files import stored

    scan_check = Path(preprocess.SOURCE).with_name("scan_check.cu")
    for source, macros in ((preprocess.SOURCE, preprocess.macros(stored())), (scan_check, {})):
        assert cuda.compile_cubin(source, arch, **macros).startswith(b"\x7fELF")
