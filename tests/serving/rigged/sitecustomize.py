"""With this folder on PYTHONPATH, a worker wraps its backends in `rig.Rigged`."""

import sys

if "detectd.serving.worker" in sys.orig_argv:
    from detectd import backends
    from tests.serving.rig import Rigged

    open_backend = backends.open_backend
    backends.open_backend = lambda *arguments: Rigged(open_backend(*arguments))
