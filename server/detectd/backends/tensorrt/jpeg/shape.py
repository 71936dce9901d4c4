"""The sizes that the kernels and their launches must agree on."""

from pathlib import Path

SCAN, PIXELS = (Path(__file__).with_name(name) for name in ("scan.cu", "pixels.cu"))

THREADS = 256
PIECE = 80  # bytes of a file that one thread reads
LEAD_IN = 12  # pieces; a wrong guess falls into step within a kilobyte, all but always
# For the coefficients of the files that decode together: 16 frames of 1080p, or one 4:2:0 photo of
# 68 megapixels.
ROOM = 200 << 20
MACROS = {"THREADS": THREADS, "PIECE": PIECE, "LEAD_IN": LEAD_IN, "ROOM": ROOM}

# Of the kernels' structs, and of a block's coefficients.
WINDOW_BYTES = THREADS * PIECE * 9 // 8 + 24
FILE_BYTES, LINK_BYTES, BLOCK_BYTES = 56, 8, 130


def windows(length: int) -> int:
    """How many it takes to cover a file."""
    return length // ((THREADS - LEAD_IN - 1) * PIECE) + 1
