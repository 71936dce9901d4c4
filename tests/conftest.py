import pytest

import detectd  # noqa: F401  (turns ONNX Runtime's telemetry off before any test imports it)
from tests.support import gpu_missing


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := gpu_missing()):
            item.add_marker(pytest.mark.skip(reason=reason))
