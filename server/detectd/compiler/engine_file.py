"""Reads and writes engine files, which hold a model's executables: one for each canvas.

An engine file is a zip archive. Its first executable is stored in these members:

    manifest.json   the format, the TensorRT release, the model's description, tensors and steps
    step0.plan      a TensorRT plan, for each step that is an engine
    step1.onnx      an ONNX NodeProto, for each step that is a plugin
    head.onnx       the DetectionOutput node
    probe.npz       the self-check's picture, and the CPU's results for it

Format 1 has nothing more. In format 2, each further executable has the same members in a folder
of its own, and the first manifest lists those folders under "others".
"""

import io
import json
from collections.abc import Sequence
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import onnx

import detectd_plugins.fused  # noqa: F401  (stored steps name its plugins)
from detectd.compiler.executable import Executable, PlanStep, Probe
from detectd.compiler.partition import PluginStep, plugin_step
from detectd.errors import ModelError
from detectd.models.info import ModelInfo
from detectd_plugins.nodes import to_node
from detectd_plugins.plugin import TensorType

FORMAT = 2
REBUILD = "rebuild it on this host with `detectd build MODEL -o FILE`"

# The fields of an Executable that JSON can hold as they are.
_PLAIN = (
    "release",
    "precision",
    "architecture",
    "batches",
    "channels_last",
    "layers",
    "plugins",
)


def serialize(executables: Sequence[Executable]) -> bytes:
    first, *rest = executables
    others = {"{}x{}/".format(*executable.canvas): executable for executable in rest}
    file = io.BytesIO()
    with ZipFile(file, "w") as archive:
        _write(archive, "", first, format=FORMAT, others=list(others))
        for folder, executable in others.items():
            _write(archive, folder, executable)
    return file.getvalue()


def deserialize(content: bytes, source: str) -> list[Executable]:
    """Read a file of any format up to the current one. `source` names the file in errors."""
    try:
        with ZipFile(io.BytesIO(content)) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] not in range(1, FORMAT + 1):
                raise ModelError(
                    f"{source} is an engine file of format {manifest['format']}, and this "
                    f"detectd reads formats up to {FORMAT}; upgrade detectd, or {REBUILD}"
                )
            return [_read(archive, folder) for folder in ("", *manifest.get("others", ()))]
    except (BadZipFile, KeyError, ValueError) as error:
        raise ModelError(
            f"{source} is cut short, damaged or not a detectd engine file ({error}); "
            f"copy it again, or {REBUILD}"
        ) from error


def _write(archive: ZipFile, folder: str, executable: Executable, **header: Any) -> None:
    probe, steps = executable.probe, enumerate(executable.steps)
    manifest = {
        **header,
        "model": executable.info.model_dump(
            exclude={"threshold"} - executable.info.model_fields_set
        ),
        **{key: getattr(executable, key) for key in _PLAIN},
        "tensors": {name: [t.shape, t.dtype.name] for name, t in executable.tensors.items()},
        "steps": [_write_step(archive, f"{folder}step{index}", step) for index, step in steps],
        "head": _write_step(archive, f"{folder}head", executable.head),
        "probe": list(probe.expected),
        "probe_ordered": probe.ordered,
        "probe_noise": probe.noise,
    }
    archive.writestr(f"{folder}manifest.json", json.dumps(manifest))
    with archive.open(f"{folder}probe.npz", "w") as member:
        np.savez_compressed(member, probe.picture, *probe.expected.values())


def _read(archive: ZipFile, folder: str) -> Executable:
    manifest = json.loads(archive.read(f"{folder}manifest.json"))
    picture, *arrays = np.load(io.BytesIO(archive.read(f"{folder}probe.npz"))).values()
    expected = dict(zip(manifest["probe"], arrays, strict=True))
    plain = {key: manifest[key] for key in _PLAIN}
    plain |= {key: tuple(plain[key]) for key in ("batches", "plugins")}
    plain["layers"] = {k: (tuple(v[0]), v[1]) for k, v in plain["layers"].items()}
    return Executable(
        info=ModelInfo.model_validate({"fixed_iou": True} | manifest["model"]),
        tensors={
            name: TensorType(tuple(shape), np.dtype(dtype))
            for name, (shape, dtype) in manifest["tensors"].items()
        },
        steps=[_read_step(archive, step) for step in manifest["steps"]],
        head=_read_plugin(archive, manifest["head"]),
        probe=Probe(
            picture, expected, manifest.get("probe_ordered", True), manifest.get("probe_noise", 0)
        ),
        **plain,
    )


def _write_step(archive: ZipFile, stem: str, step: PlanStep | PluginStep) -> dict[str, Any]:
    if isinstance(step, PlanStep):
        archive.writestr(f"{stem}.plan", step.plan)
        return vars(step) | {"plan": f"{stem}.plan"}
    node = to_node(step.plugin, step.inputs, step.outputs, step.name)
    archive.writestr(f"{stem}.onnx", node.SerializeToString())
    return {"plugin": f"{stem}.onnx"}


def _read_step(archive: ZipFile, entry: dict[str, Any]) -> PlanStep | PluginStep:
    if "plugin" in entry:
        return _read_plugin(archive, entry)
    return PlanStep(
        archive.read(entry["plan"]), *(tuple(entry[key]) for key in ("inputs", "outputs", "names"))
    )


def _read_plugin(archive: ZipFile, entry: dict[str, Any]) -> PluginStep:
    return plugin_step(onnx.NodeProto.FromString(archive.read(entry["plugin"])))
