"""Reads a JPEG's markers (ITU-T T.81, annex B) in a tenth of the time that Pillow takes."""

import struct

from detectd.errors import BadImage

SIGNATURE = b"\xff\xd8\xff"

END_OF_IMAGE = b"\xff\xd9"
SCAN = 0xDA
_BASELINE, _HUFFMAN, _QUANTIZATION, _APP1, _APP14 = 0xC0, 0xC4, 0xDB, 0xE1, 0xEE
FRAMES = frozenset(range(0xC0, 0xD0)) - {_HUFFMAN, 0xC8, 0xCC}
# Fill and stuffed bytes, and the markers that have no length.
_BARE = frozenset({0xFF, 0x00, 0x01, *range(0xD0, 0xDA)})
# Real files have a few dozen. The limit bounds the time that one request holds the event loop.
MAX_SEGMENTS = 4096
# A file with no end marker may end in this many zeros. More are taken for padding, not for pixels.
MAX_FINAL_ZEROS = 2

# The sampling factors that the GPU's kernels take. Each byte is a component's, across and down.
_SUPPORTED_SAMPLING = frozenset(
    {
        b"\x11",  # gray
        b"\x11\x11\x11",  # 4:4:4
        b"\x12\x12\x12",  # 4:4:4, as FFmpeg writes it
        b"\x21\x11\x11",  # 4:2:2
        b"\x22\x12\x12",  # 4:2:2, as FFmpeg writes it
        b"\x12\x11\x11",  # 4:4:0, which is 4:2:2 after a lossless rotation
        b"\x22\x11\x11",  # 4:2:0
    }
)
_MIN_SIDE = 16
_PADDING = bytes(MAX_FINAL_ZEROS + 1)

_ORIENTATION_TAG, _SHORT, _LONG = 0x0112, 3, 4
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}


def read_markers(data: bytes) -> tuple[int, int, int, bool, int]:
    """Returns a JPEG's width, height, orientation and `Header.baseline`, and its segments' length.

    Nothing past that length matters, except whether the file ends there or ends in zeros.
    """
    try:
        return _read_markers(data)
    except IndexError:
        raise cut_short() from None


def cut_short() -> BadImage:
    return BadImage("the JPEG is cut short, or part of its data is missing; send the whole file")


def corrupt(found: str) -> BadImage:
    return BadImage(f"the JPEG is corrupt: it has {found}; save it again")


def _read_markers(data: bytes) -> tuple[int, int, int, bool, int]:
    process = orientation = 0
    frame = b""
    quantization = rgb = stray = False
    at = 2
    for _ in range(MAX_SEGMENTS):
        marker = data[at + 1]
        if data[at] != 0xFF or marker in _BARE:  # decoders skip what lies between segments
            at = data.find(b"\xff", at + 1) % (len(data) + 1)  # -1 wraps round to the end
            stray = True  # the GPU might skip differently, and then find another size
            continue
        start = at + 4
        at += 2 + data[at + 2] * 256 + data[at + 3]
        if marker == _QUANTIZATION:
            quantization = True
        elif marker == SCAN:
            break
        elif marker in FRAMES:
            if process:
                raise corrupt("two frame headers")
            process, frame = marker, data[start:at]
        elif marker == _APP1 and not orientation and data.startswith(b"Exif\0\0", start):
            orientation = _read_orientation(data[start + 6 : at])
        elif marker == _APP14 and data.startswith(b"Adobe", start):
            rgb = data[start:at][11:12] == b"\0"
    else:
        raise corrupt(f"no pixels in its first {MAX_SEGMENTS} segments")

    if at >= len(data):
        raise cut_short()
    if len(frame) < 9:
        raise corrupt("no frame header")
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8:
        raise BadImage(f"the image is a {bits}-bit JPEG; save it with 8 bits per channel")
    if not (width and height):
        raise corrupt(f"a size of {width}x{height}")
    baseline = (
        process == _BASELINE
        and quantization
        and data[start:at][:1] == bytes([components])  # all in one scan
        and frame[7::3] in _SUPPORTED_SAMPLING
        and not (stray or rgb or frame[6::3] == b"RGB")
        and not (data.endswith(_PADDING) and data.rfind(END_OF_IMAGE, at) < 0)
        and width >= _MIN_SIDE <= height
    )
    return width, height, orientation or 1, baseline, max(start, at)


def _read_orientation(tiff: bytes) -> int:
    """Reads the first directory of EXIF data. As in a browser, broken EXIF means upright."""
    try:
        order = _BYTE_ORDERS[tiff[:4]]
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + {_SHORT: "H", _LONG: "I"}[kind], tiff, at + 8)
                return value if 1 <= value <= 8 else 1
    except (KeyError, struct.error):
        pass
    return 1
