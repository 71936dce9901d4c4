"""No answer may come from another request's pixels, whatever nvJPEG makes of a file."""

import io
import math
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from detectd.backends import open_backend
from detectd.backends.base import JOB, UNDECODED, BackendOptions, Decoder
from detectd.backends.jobs import as_jpeg
from detectd.backends.tensorrt import preprocess
from detectd.errors import DetectdError
from detectd.images.header import read_header
from tests.gpu import jpegs
from tests.support import encode, photo, res10


@pytest.fixture(scope="module")
def backend():
    opened = open_backend(str(res10()), BackendOptions("tensorrt"))
    yield opened
    opened.close()


@pytest.fixture(params=[Decoder.NVJPEG_HARDWARE, Decoder.CUDA], ids=lambda kind: kind.name)
def kind(request, backend, monkeypatch):
    """Every batch goes to this kind of decoder."""
    monkeypatch.setattr("detectd.backends.tensorrt.lane.best_for", lambda _: request.param)
    with backend.decoders.lend(request.param) as decoder:
        if decoder.kind != request.param:
            pytest.skip("this GPU has no hardware decoder")
    with backend.gpu.current():
        yield request.param


def jobs_for(files):
    payloads = [as_jpeg(file, read_header(file), 1 << 30) for file in files]
    return np.array([p.job(np.frombuffer(p.data, "u1").ctypes.data, 0.5) for p in payloads], JOB)


def decode(backend, kind, files):
    """Each file's pixels, or None where it is handed back."""
    import pycuda.driver as cuda

    from detectd.backends.tensorrt.jpeg.files import Files

    jobs, stream = jobs_for(files), backend.executor.stream
    shapes = [(height, width, 3) for height, width in jobs[["height", "width"]].tolist()]
    buffers = [cuda.mem_alloc(math.prod(shape)) for shape in shapes]
    pictures = np.zeros(len(jobs), preprocess.PICTURE)
    pictures["pixels"], pictures["pitch"] = [*map(int, buffers)], 3 * jobs["width"]
    staged = Files(len(jobs))
    with backend.decoders.lend(kind) as decoder:
        refused = decoder.decode(jobs, pictures, staged, stream)
    stream.synchronize()
    return [
        cuda.from_device(buffers[i], shapes[i], np.uint8) if sound and i not in refused else None
        for i, sound in enumerate(staged.sound())
    ]


@pytest.mark.gpu
def test_whole_files_give_libjpegs_pixels(backend, kind):
    files = dict(jpegs.whole())
    # More pixels than the kernels take at once, so that they go in several rounds.
    files |= {f"photo {i}": encode(photo("chelsea"), size=(4000, 3000 - i)) for i in range(3)}
    for (name, file), pixels in zip(
        files.items(), decode(backend, kind, files.values()), strict=True
    ):
        assert pixels is not None, name
        error = np.abs(pixels.astype(np.int16) - Image.open(io.BytesIO(file)).convert("RGB"))
        assert error.mean() < 0.5, name
        assert kind != Decoder.CUDA or error.max() <= 4, name


@pytest.mark.gpu
def test_a_file_with_random_damage_never_shows_an_earlier_picture(backend, kind):
    """Decoded after two different pictures, it must come out the same, or not at all."""
    random, file = np.random.default_rng(0), jpegs.whole()["restart each row"]
    size, mutants = photo("coffee").shape[1::-1], []
    while len(mutants) < 280:
        mutant = bytearray(file if len(mutants) % 2 else jpegs.whole()["4:2:0"])
        mutant[random.integers(2, 700 if len(mutants) % 4 < 2 else len(mutant))] = random.integers(
            256
        )
        with suppress(DetectdError):
            header = read_header(bytes(mutant))
            if header.baseline and (header.width, header.height) == size:
                mutants.append(bytes(mutant))
    earlier = [encode(photo(name), size=size, quality=50) for name in ("astronaut", "chelsea")]
    outcomes = set()
    for batch in (mutants[start : start + 14] for start in range(0, len(mutants), 14)):
        first, second = (
            decode(backend, kind, [other] * 14) and decode(backend, kind, batch)
            for other in earlier
        )
        np.testing.assert_equal(first, second)
        outcomes.update(pixels is None for pixels in first)
    assert outcomes == {True, False}


@pytest.mark.gpu
def test_a_damaged_file_is_handed_back_and_its_neighbours_are_unharmed(backend, kind):
    face = encode(photo("astronaut"))
    (expected,) = backend.lanes[0].run(jobs_for([face])).rows[:, :1].tolist()
    for name, file in jpegs.damaged().items():
        outcome = backend.lanes[0].run(jobs_for([face, file, face]))
        assert outcome.counts.tolist() == [1, UNDECODED, 1], name
        assert set(outcome.decoders) == {kind}
        np.testing.assert_allclose(outcome.rows[[0, 2], :1], [expected] * 2, atol=0.002)


@pytest.mark.parametrize("arch", [75, 90, 120])
def test_the_image_kernels_compile_without_a_gpu(arch):
    cuda = pytest.importorskip("detectd_plugins.cuda", reason="needs NVRTC, from the cuda extra")
    from tests.gpu.test_engine_files import stored

    folder = preprocess.SOURCE.parent / "jpeg"
    for source, macros in (
        (preprocess.SOURCE, preprocess.macros(stored())),
        (folder / "scan.cu", {"KEEP": True}),
        (folder / "pixels.cu", {}),
    ):
        assert cuda.compile_cubin(source, arch, **macros).startswith(b"\x7fELF")
