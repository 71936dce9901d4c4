import io
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from detectd.errors import BadImage, TooLarge
from detectd.media.header import Header, read_header
from harness.samples import encode, photo
from tests.media import cases


@st.composite
def exif_blocks(draw):
    exif = Image.Exif()
    exif.endian = draw(st.sampled_from("<>"))
    for tag in draw(st.sets(st.sampled_from([0x010E, 0x010F, 0x0110, 0x0131]))):
        exif[tag] = draw(st.text("abc", max_size=30))
    if draw(st.booleans()):
        exif[0x0112] = draw(st.integers(0, 10))
    return exif.tobytes()


@st.composite
def jpegs(draw):
    """A file, and whether its options make it plain."""
    size = draw(st.tuples(st.integers(1, 300), st.integers(1, 40)))
    mode, progressive = draw(st.sampled_from(["RGB", "L", "CMYK"])), draw(st.booleans())
    options = {"subsampling": draw(st.integers(0, 2))} if mode == "RGB" else {}
    file = cases.save(
        Image.fromarray(cases.face()).resize(size).convert(mode),
        "JPEG",
        quality=draw(st.integers(1, 100)),
        optimize=draw(st.booleans()),
        progressive=progressive,
        exif=draw(st.just(b"") | exif_blocks()),
        comment=draw(st.sampled_from([b"", b"\xff\xd9", b"\xff\xda\0\2\xff\xd9"])),
        **options,
    )
    if draw(st.booleans()):
        file = cases.with_segment(file, 0xE5, cases.turned("JPEG", 8, cases.face((20, 20))))
    return file, mode != "CMYK" and not progressive and min(size) >= 16


@settings(deadline=None, max_examples=300)
@given(jpegs(), st.binary(max_size=20))
def test_a_jpegs_header_reads_as_in_pillow(jpeg, trailer):
    file, plain = jpeg
    image = Image.open(io.BytesIO(file))
    orientation = image.getexif().get(0x0112)
    orientation = orientation if orientation in range(1, 9) else 1
    assert read_header(file + trailer) == Header("JPEG", *image.size, orientation, plain)


@settings(deadline=None, max_examples=100)
@given(st.data())
def test_a_jpegs_header_does_not_depend_on_the_file_before_it(data):
    whole, unrelated = (encode(cases.face(), size=(side, side)) for side in (32, 48))
    scan = whole.index(b"\xff\xda")

    def damaged():
        at, byte = data.draw(st.integers(scan, scan + 20)), data.draw(st.sampled_from(b"\0\1\3"))
        file = data.draw(st.sampled_from([whole, whole[:at] + bytes([byte]) + whole[at + 1 :]]))
        return data.draw(st.sampled_from([file, file[:at], file[:-2] + bytes(9)]))

    def read_after(earlier, file):
        for each in (earlier, file):
            try:
                outcome = read_header(each)
            except BadImage as error:
                outcome = str(error)
        return outcome

    file = damaged()
    assert read_after(damaged(), file) == read_after(unrelated, file)


@settings(deadline=None, max_examples=15)
@given(jpegs())
def test_a_jpeg_cut_at_any_byte_of_its_header_is_refused(jpeg):
    file, _ = jpeg
    for length in range(3, file.rindex(b"\xff\xdb")):
        with pytest.raises(BadImage, match="cut short"):
            read_header(file[:length])


def test_an_orientation_stored_as_a_long_is_read():
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
    assert read_header(cases.jpeg(exif=exif)).upright == (180, 240)


@pytest.mark.parametrize("name", ["jpeg-420", "png-palette"])
def test_the_pixel_limit_is_inclusive(name):
    data = cases.GOOD[name].file()
    assert read_header(data, max_pixels=240 * 180).upright == (240, 180)
    with pytest.raises(TooLarge, match="240x180"):
        read_header(data, max_pixels=240 * 180 - 1)


def test_fuzzing_finds_no_crash_and_no_false_header(tmp_path):
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "tests.media.fuzz_header", tmp_path]
    flags = ["-runs=30000", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    run = subprocess.run(
        command + flags, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr[-2000:]
    assert "Done 30000 runs" in run.stderr


def test_a_file_with_bytes_between_its_segments_is_left_to_the_cpu():
    file = encode(photo("coffee"))
    frame = file.index(b"\xff\xc0")
    assert read_header(file).baseline
    assert not read_header(file[:frame] + b"\0\xff\x01" + file[frame:]).baseline
