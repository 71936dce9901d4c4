"""Tiny models that tell their versions apart, and a reload that is waited for."""

import signal

from harness.server import wait_until
from tests.models.support import TINY_MANIFEST, write_model


def write(folder, label="cat", settings=""):
    """A tiny model, whose first label tells which version has answered."""
    return write_model(folder, manifest=settings + TINY_MANIFEST.replace("cat", label))


def reload(server):
    """Send SIGHUP, wait until the reload has ended, and return whether all of it succeeded."""
    before = [server.metric("detectd_reloads_total", result=key) for key in ("ok", "failed")]
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.metric("detectd_reloads_total") > sum(before), 300)
    return server.metric("detectd_reloads_total", result="ok") > before[0]
