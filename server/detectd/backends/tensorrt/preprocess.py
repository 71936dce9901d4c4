"""The Python side of preprocess.cu, which orients, resizes and normalises a batch."""

from pathlib import Path
from typing import Any

import numpy as np

from detectd.backends.tensorrt.program import Program
from detectd.models.model import IMAGE

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 256

PICTURE = np.dtype(  # struct Picture in preprocess.cu
    [
        ("pixels", np.uint64),
        ("width", np.int32),
        ("height", np.int32),
        ("pitch", np.int32),
        ("orientation", np.int32),
        ("placed", np.int32, 4),
        ("threshold", np.float32),
    ],
    align=True,
)


def macros(program: Program) -> dict[str, Any]:
    from detectd_plugins.cuda import C_TYPES

    spec = program.info.input
    return {
        "ELEMENT": C_TYPES[program.tensors[IMAGE].dtype],
        "WIDTH": spec.width,
        "HEIGHT": spec.height,
        "CHANNELS": len(spec.mean),
        "SWAP": spec.channels == "bgr",
        "CHANNELS_LAST": program.channels_last,
        **{f"MEAN_{c}": float(value) for c, value in enumerate(np.resize(spec.mean, 3))},
        **{f"SCALE_{c}": float(value) for c, value in enumerate(np.resize(spec.scale, 3))},
    }
