"""`detectd detect` finds objects in images, videos and cameras."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from detectd.cli import options
from detectd.cli.options import option
from detectd.errors import DetectdError
from detectd.runtime.interface import BackendOptions

Threshold = Annotated[float, option("threshold", "Scores above it are kept.")]
MaxDetections = Annotated[int, option("max-detections", "The most boxes for an image.")]
Iou = Annotated[
    float | None, option("iou", "The most overlap that NMS allows.", show_default="the model's")
]
Tile = Annotated[int | None, option("tile", "Also detect in tiles of this many pixels a side.")]


def detect(
    model: options.Model,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Images, videos, folders of them, or camera URLs."),
    ],
    threshold: Annotated[
        float | None, option("threshold", "Scores above it are kept.", show_default="the model's")
    ] = None,
    labels: Annotated[str | None, option("labels", "Keep only these; comma-separated.")] = None,
    max_detections: MaxDetections = 100,
    iou: Iou = None,
    tile: Tile = None,
    track: Annotated[bool, option("track", "Give each object in a video a track_id.")] = False,
    fps: Annotated[
        float | None, option("fps", "Detect in at most this many frames a second of each video.")
    ] = None,
    processes: Annotated[
        int | None,
        option(
            "processes",
            "Share video files among this many processes.",
            min=1,
            max=16,
            show_default="one for every two of the GPU's video decoders",
        ),
    ] = None,
    format: Annotated[
        Literal["jsonl", "coco"], option("format", "A line an image or frame, or COCO's results.")
    ] = "jsonl",
    draw: Annotated[
        Path | None, option("draw", "A folder for annotated copies.", file_okay=False)
    ] = None,
    server: Annotated[
        str | None,
        option("server", "Ask a server for its MODEL: gRPC's HOST:PORT, or an http:// URL."),
    ] = None,
    api_key: options.ApiKey = None,
    ca: Annotated[
        Path | None,
        option("ca", "A PEM certificate to trust for --server.", exists=True, dir_okay=False),
    ] = None,
    backend: options.Backend = BackendOptions.backend,
    precision: options.Precision = BackendOptions.precision,
    plugin_library: options.PluginLibrary = None,
) -> None:
    """Find objects in images, videos and cameras. Exits with 1 if any input could not be read."""
    from detectd.detection import Query
    from detectd.media.video.packets import StreamOptions
    from detectd.models.class_names import label_names
    from detectd.pipeline.runners import InProcess, OnServer
    from detectd.pipeline.scan import scan

    query = Query(None, threshold, label_names(labels), max_detections, iou, tile)
    video = StreamOptions(fps=fps, track=track)
    libraries = tuple(plugin_library or ())
    local = {"backend": backend, "precision": precision, "plugin_libraries": libraries}
    with _plain_os_errors():
        runner = (
            OnServer(model, query, video, server, api_key=api_key, ca=ca)
            if server
            else InProcess(model, query, video, processes, **local)
        )
        with closing(runner), _orderly_termination():
            if not scan(runner, inputs, format, draw, fps):
                raise typer.Exit(1)


@contextmanager
def _plain_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has seen enough, as `head` does, and Typer exits quietly
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise DetectdError(f"{place}{error.strerror or error}") from None


@contextmanager
def _orderly_termination() -> Iterator[None]:
    """Let SIGTERM end the command as Ctrl-C does, so that its output and drawings are finished."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
