"""When a batch starts, and how large it is. The numbers to tune are all here."""

from detectd.backends.base import Backend

# A GPU's lanes share one device, so a small batch beside running ones only slows them. With this
# many lanes running, another starts once this share of a full batch is waiting.
FILL = (0, 1 / 16, 3 / 16, 7 / 16)
# An H100's JPEG decoder takes seven images at a time: 14 cost it as long as 8.
STEP = 7
# But no image is held back for longer: what is running may be one huge photo.
HOLD_SECONDS = 0.003
# How often a lane that is held back counts the queue again, if no batch ends first.
RECOUNT_SECONDS = 0.0002


def batch_size(backend: Backend, waiting: int, running: int, held: float) -> int:
    """How many of the waiting images a free lane takes; 0 for none yet.

    `running` other lanes are busy, and this one has let the images wait for `held` seconds.
    """
    if backend.name == "cpu":  # each lane has cores of its own: leave the free ones their share
        return min(-(-waiting // (len(backend.lanes) - running)), backend.max_batch)
    waiting = min(waiting, backend.max_batch)
    if not running:
        return waiting
    if held < HOLD_SECONDS and waiting < backend.max_batch * FILL[min(running, len(FILL) - 1)]:
        return 0
    return waiting - waiting % STEP if waiting > 2 * STEP else waiting
