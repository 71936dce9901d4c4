"""The plugin that docs/plugins.md adds from outside the package."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from tests.plugins import cases, device

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"


@pytest.fixture
def site(tmp_path):
    """A folder in which the page's files are installed."""
    for name, text in re.findall(r"```\w+\n\S+ (swish\.\w+)\n(.*?)```", PAGE.read_text(), re.S):
        (tmp_path / name).write_text(text)
    (metadata := tmp_path / "swish-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: swish\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[detectd.plugins]\nswish = swish\n")
    return tmp_path


def test_an_installed_plugin_is_found_without_an_import(site):
    script = "import detectd_plugins; print(detectd_plugins.create('Swish', {'beta': 2}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "beta=2.0\n"


@pytest.mark.gpu
def test_its_kernel_matches_its_reference(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    x = np.linspace(-4, 4, 600, dtype=np.float32).reshape(2, 300)
    case = cases.Case(import_module("swish").Swish(beta=1.5), [x])
    cases.assert_matches_reference(case, device.run(case))
