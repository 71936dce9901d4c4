"""The inputs and results of the layer tests in Caffe's `ssd` branch (weiliu89/caffe)."""

import numpy as np
import pytest

from detectd_plugins import DetectionOutput, Normalize
from tests.plugins import device
from tests.plugins.cases import Case


@pytest.fixture(params=["reference", pytest.param("kernels", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "kernels":
        return device.run
    return lambda case: case.plugin.reference(*case.inputs)


@pytest.mark.parametrize(("across_spatial", "axes"), [(True, (1, 2, 3)), (False, 1)])
@pytest.mark.parametrize("scale", [[1], [10], [10, 10, 10]])
def test_normalize_gives_the_norm_of_its_scale(run, across_spatial, axes, scale):
    plugin = Normalize(scale=scale, across_spatial=across_spatial, channel_shared=len(scale) == 1)
    (y,) = run(Case(plugin, [np.ones((2, 3, 2, 3), np.float32)]))
    np.testing.assert_allclose(np.sqrt(np.square(y).sum(axes)), scale[0], atol=1e-5)


# Image, class, score, x1, y1; every box is 0.3 square. Each class is best first.
SHARED = [
    (0, 1, 1.0, 0.15, 0.15),
    (0, 1, 0.8, 0.55, 0.15),
    (0, 1, 0.6, 0.15, 0.55),
    (0, 1, 0.4, 0.55, 0.55),
    (1, 1, 0.6, 0.45, 0.45),
    (1, 1, 0.0, 0.25, 0.25),
]
PER_CLASS = [
    (0, 0, 0.6, 0.55, 0.55),
    (0, 0, 0.4, 0.15, 0.55),
    (0, 0, 0.2, 0.55, 0.15),
    (0, 0, 0.0, 0.15, 0.15),
    (0, 1, 1.0, 0.20, 0.20),
    (0, 1, 0.8, 0.50, 0.20),
    (0, 1, 0.6, 0.20, 0.50),
    (0, 1, 0.4, 0.50, 0.50),
    (1, 0, 1.0, 0.25, 0.25),
    (1, 0, 0.4, 0.45, 0.45),
    (1, 1, 0.6, 0.40, 0.40),
]


@pytest.mark.parametrize(
    ("share_location", "background", "top_k", "rows"),
    [
        (True, 0, -1, range(6)),
        (True, 0, 2, [0, 1, 4]),
        (False, -1, -1, range(11)),
        (False, -1, 2, [0, 1, 4, 5, 8, 10]),
        (False, 0, -1, [4, 5, 6, 7, 10]),
        (False, 0, 2, [4, 5, 10]),
    ],
)
def test_detection_output_finds_caffes_boxes(run, share_location, background, top_k, rows):
    centres = np.array([(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)])
    plugin = DetectionOutput(
        num_classes=2,
        priors=np.hstack([centres - 0.15, centres + 0.15]),
        variances=[0.1] * 4,
        code_type="CORNER",
        share_location=share_location,
        background_label_id=background,
        nms_threshold=0.1,
        top_k=top_k,
    )
    image, prior, label = np.indices((2, 4, 2))
    conf = np.where(image == label, prior * 0.2, 1 - prior * 0.2)
    inwards = np.tile(np.sign(0.5 - centres), 2)
    loc = (image + label / 2 + 0.5)[..., None] * inwards[:, None]
    inputs = [loc[:, :, :1] if share_location else loc, conf, [np.finfo(np.float32).min] * 2]
    detections, counts = run(Case(plugin, [np.array(x, np.float32) for x in inputs]))

    found = [(n, row[5], row[4], *row[:4]) for n in (0, 1) for row in detections[n, : counts[n]]]
    table = SHARED if share_location else PER_CLASS
    expected = [(*table[i], table[i][3] + 0.3, table[i][4] + 0.3) for i in rows]
    np.testing.assert_allclose(sorted(found, key=lambda row: row[:2]), expected, atol=1e-6)
