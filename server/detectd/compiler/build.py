"""Compiles a model into an executable: rewrite its graph, cut it at plugins, build each piece."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from detectd.compiler.executable import RANKING, Executable, PlanStep, Probe
from detectd.compiler.options import CompileOptions
from detectd.compiler.partition import PluginStep, Segment, plugin_step, split
from detectd.compiler.passes.dequantize import dequantize
from detectd.compiler.passes.draft import Draft, is_fused
from detectd.compiler.passes.fusion import fuse
from detectd.compiler.passes.merge_heads import merge_heads
from detectd.compiler.passes.precision import to_half
from detectd.compiler.probe import draw_picture, make_probe
from detectd.compiler.tensorrt import LOGGER, RELEASE, RTX, TURING, load_plugins, trt
from detectd.errors import ModelError
from detectd.models.model import IMAGE, THRESHOLD, Model
from detectd.models.shapes import declare, tensor_types
from detectd_plugins import fused
from detectd_plugins.nodes import is_plugin
from detectd_plugins.target import Target

log = logging.getLogger(__name__)

# Past this many input pixels, a larger batch costs memory and latency and gains no speed.
_BATCH_PIXELS = 64 * 512 * 512
_PRODUCTS = {"MatMul", "Gemm", "Einsum"}


def build_all(
    model: Model, options: CompileOptions, target: Target | None, inside: bool = False
) -> list[Executable]:
    """Build an executable for each of the model's canvases."""
    return [
        replace(build(sized, options, target, inside), info=model.info)
        for sized in model.for_each_canvas()
    ]


def build(
    model: Model, options: CompileOptions, target: Target | None, inside: bool = False
) -> Executable:
    """Build a model of one input size.

    `target` is None on a host without a GPU. `inside` puts the plugins in the engine, unless
    some of them are fused kernels.
    """
    architecture = target.architecture if target else None
    spec = model.info.input
    most = min(options.max_batch, max(1, _BATCH_PIXELS // (spec.width * spec.height)))
    batches = (1, min(most, model.max_batch or most))
    draft = Draft(_with_fixed_size(model))
    # The self-check compares with the graph that is built, which has no quantisation noise.
    reference = draft.finish() if dequantize(draft) else model.graph
    probe = make_probe(reference, draft, spec)
    half, channels_last = options.precision == "fp16", False
    if options.fuse is not False:
        if half and target and target.architecture >= fused.OLDEST_ARCHITECTURE:
            shaped_for = Target(*options.target) if options.target else target
            channels_last = fuse(draft, batches[1], shaped_for)
        merge_heads(draft)
    has_fused = channels_last or any(map(is_fused, draft.nodes))
    if half:
        to_half(draft)
    elif RTX and architecture == TURING and any(n.op_type in _PRODUCTS for n in draft.nodes):
        # It would build, and multiply matrices to all zeros.
        raise ModelError(
            f"{model.info.name} multiplies matrices, which {RELEASE} cannot do in FP32 on a "
            "Turing GPU; use --precision fp16"
        )
    with _progress(f"Building {model.info.name} at {spec.width}x{spec.height} with {RELEASE}"):
        executable = assemble(model, draft, batches, target, inside and not has_fused)
    if has_fused or (RTX and architecture == TURING):
        executable = replace(executable, architecture=architecture, channels_last=channels_last)
    return replace(executable, precision=options.precision, probe=probe)


def assemble(
    model: Model, draft: Draft, batches: tuple[int, int], target: Target | None, inside: bool
) -> Executable:
    """Build the draft's steps. The caller fills in the precision and the probe's results."""
    graph = draft.finish()
    types = tensor_types(graph)
    head = plugin_step(draft.nodes[-1])
    pieces = [_whole(graph, head)] if inside else split(graph)
    steps = [
        build_plan(piece, batches, target) if isinstance(piece, Segment) else piece
        for piece in pieces
    ]
    used = dict.fromkeys(name for step in steps for name in (*step.inputs, *step.outputs))
    if unknown := [name for name in used if name not in types]:
        raise ModelError(
            f"{model.info.name}: the size of {unknown[0]!r} depends on the data, and the GPU "
            "needs it fixed; export the network with static shapes, or use --backend cpu"
        )
    spec = model.info.input
    return Executable(
        info=model.info,
        release=RELEASE,
        precision="fp32",
        architecture=None,
        batches=batches,
        channels_last=False,
        tensors={name: types[name] for name in used},
        steps=steps,
        head=head,
        layers={node.name: (draft.layers[node.name], is_plugin(node)) for node in draft.nodes},
        plugins=tuple(dict.fromkeys(node.op_type for node in draft.nodes if is_plugin(node))),
        probe=Probe(draw_picture(spec.width, spec.height), {}),
    )


def _with_fixed_size(model: Model) -> onnx.ModelProto:
    graph = onnx.ModelProto()
    graph.CopyFrom(model.graph)
    (image,) = (value for value in graph.graph.input if value.name == IMAGE)
    height, width = image.type.tensor_type.shape.dim[2:]
    height.dim_value, width.dim_value = model.info.input.height, model.info.input.width
    return graph


def _whole(graph: onnx.ModelProto, head: PluginStep) -> Segment:
    """Make one segment with the plugins in it, whose outputs include what the self-check reads."""
    load_plugins()
    types = tensor_types(graph)
    shown = [name for name in head.inputs if name != THRESHOLD]
    graph.graph.output.extend(declare(name, types[name], free_batch=True) for name in shown)
    shown += [RANKING] * (RANKING in (value.name for value in graph.graph.output))
    return Segment(graph, tuple(v.name for v in graph.graph.input), (*head.outputs, *shown))


def builder_config(builder: Any, target: Target | None) -> Any:
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # ties kernels to their layers
    if not RTX:
        config.clear_flag(trt.BuilderFlag.TF32)  # FP32 on request means all its digits
        return config
    if target and target.architecture == TURING:  # by default a plan is for Ampere and later
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    return config


def build_plan(
    segment: Segment, batches: tuple[int, int], target: Target | None = None
) -> PlanStep:
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    serialized = segment.graph.SerializeToString()
    if not parser.parse(serialized):
        error = parser.get_error(0)
        raise ModelError(
            f"{RELEASE} cannot run layer {error.node_name()!r} ({error.node_operator()}): "
            f"{error.desc()}; --backend cpu may run it"
        )
    config = builder_config(builder, target)
    least, most = batches
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        rest = tuple(tensor.shape)[1:]
        profile.set_shape(tensor.name, (least, *rest), (most, *rest), (most, *rest))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ModelError(f"{RELEASE} cannot build the network: {LOGGER.reason()}")
    return PlanStep(bytes(plan), segment.inputs, segment.outputs, segment.inputs + segment.outputs)


@contextmanager
def _progress(task: str) -> Iterator[None]:
    """Log the task, and on a terminal show a spinner with a clock until it is done."""
    log.info("%s, which may take some minutes; the result is cached", task)
    console = Console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task(task, total=None)
        yield
