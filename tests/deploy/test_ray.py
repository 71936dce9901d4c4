import os
import subprocess
import sys
import tempfile

import pytest

from tests.deploy.helpers import need, run

# Ray listens on every interface, and looks for a cloud's metadata service. In these namespaces it
# has loopback alone, and none of its processes outlives the test.
ISOLATED = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The second, whatever its name says, makes Ray take loopback as its address on Linux too.
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def test_both_nodes_of_a_ray_cluster_answer_as_a_detector_does():
    pytest.importorskip("ray.serve", reason="needs the ray extra")
    loopback = [need("ip"), "link", "set", "lo", "up"]
    if not os.environ.get("CI") and subprocess.call([need("unshare"), *ISOLATED, *loopback]):
        pytest.skip("this user may not make a network namespace")

    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        script = f'{" ".join(loopback)} && "$0" -m tests.deploy.ray_cluster "$1"'
        env = os.environ | LOCAL | {"HOME": folder, "TMPDIR": folder}
        run("unshare", *ISOLATED, "sh", "-c", script, sys.executable, folder, env=env, timeout=500)
