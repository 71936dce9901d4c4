"""From what the user typed to a model."""

from importlib import import_module
from pathlib import Path

from detectd.errors import ModelError
from detectd.models.manifest import Manifest
from detectd.models.model import Model, PlanModel
from detectd.models.names import DEFAULT_MODEL, MANIFEST

__all__ = ["DEFAULT_MODEL", "load_model"]


def load_model(spec: str) -> Model | PlanModel:
    """`spec` is a folder, a manifest, or a catalog name."""
    from detectd.models.caffe.network import load_caffe

    path = Path(spec).expanduser()
    if spec == DEFAULT_MODEL:
        return import_module("detectd.models.detr").load_detr()
    if not path.exists():
        raise ModelError(f"{spec} does not exist")
    return load_caffe(Manifest.read(path / MANIFEST if path.is_dir() else path))
