"""Times a backend's layers on a picture of noise."""

from collections import defaultdict

import numpy as np

from detectd.backends.base import JOB, Backend, LayerTime
from detectd.backends.jobs import from_array
from detectd.detection import Query

_WARM_UP_RUNS = 2


def mean_layer_times(backend: Backend, batch: int, runs: int) -> list[LayerTime]:
    """Seconds for `batch` images, in several calls where the backend takes fewer at once."""
    spec, lane = backend.info.input, backend.lanes[0]
    noise = np.random.default_rng(0).integers(0, 256, (spec.height, spec.width, 3), np.uint8)
    payload = from_array(noise, spec)
    job = payload.job(payload.address, Query().threshold)
    jobs = np.array([job] * batch, JOB)
    calls = np.split(jobs, range(backend.max_batch, batch, backend.max_batch))

    for call in calls * _WARM_UP_RUNS:
        lane.run(call, profile=True)
    totals: dict[tuple[tuple[str, ...], bool], float] = defaultdict(float)
    for call in calls * runs:
        for layers, plugin, seconds in lane.run(call, profile=True).layers:
            totals[layers, plugin] += seconds
    return [LayerTime(*key, seconds / runs) for key, seconds in totals.items()]
