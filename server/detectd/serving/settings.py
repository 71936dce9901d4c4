"""The server's settings. Every process of a server holds the same copy.

Each field that has a `Help` is also an option of `detectd serve` and an environment variable.
"""

from dataclasses import field
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic.dataclasses import dataclass

from detectd.runtime.interface import BackendOptions
from detectd.telemetry.logs import LogFormat, LogLevel

MB = 1 << 20
MAX_FRONTENDS = 128  # A ticket has no bits for the pages of more.


def _as_browsers_send_it(origin: str) -> str:
    """Put an origin in lower case, with no default port and no final slash."""
    if origin == "*":
        return origin
    url = urlsplit(origin.strip().lower())
    if not (url.scheme and url.hostname) or url.path not in ("", "/") or "*" in origin:
        raise ValueError(f"{origin!r} is not an origin; give one like https://example.com, or *")
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(default_port).encode('idna').decode()}"


Origin = Annotated[str, AfterValidator(_as_browsers_send_it)]
Port = Annotated[int, Field(ge=0, le=65535)]


class Help(NamedTuple):
    """What `detectd serve --help` says about a setting, and under which heading."""

    text: str
    heading: str | None = None


@dataclass(frozen=True)
class Settings:
    models: tuple[str, ...]
    backend: BackendOptions = field(default_factory=BackendOptions)
    api_key: str | None = field(default=None, repr=False)

    host: Annotated[str, Help("0.0.0.0 serves other machines too.")] = "127.0.0.1"
    port: Annotated[Port, Help("The HTTP port. 0 takes any free port.")] = 8000
    grpc_port: Annotated[Port, Help("The gRPC port. 0 takes any free port.")] = 8001
    tls_cert: Annotated[Path | None, Help("A PEM certificate chain, for both ports.")] = None
    tls_key: Annotated[Path | None, Help("The certificate's private key.")] = None
    cors_origin: Annotated[
        tuple[Origin, ...], Help("A site whose scripts may call the server, or *. Repeatable.")
    ] = ()
    frontends: Annotated[
        Annotated[int, Field(ge=1, le=MAX_FRONTENDS)] | None,
        Help("How many processes handle HTTP and gRPC. The default depends on the cores."),
    ] = None
    workers_per_gpu: Annotated[
        Annotated[int, Field(ge=1, le=8)] | None,
        Help("The most workers that video streams may start. The default depends on the GPU."),
    ] = None

    max_body_mb: Annotated[float, Field(gt=0, le=2000), Help("The largest request.", "Limits")] = 32
    max_megapixels: Annotated[
        float, Field(gt=0, le=4000), Help("The largest image that is accepted.", "Limits")
    ] = 64
    max_queue: Annotated[
        PositiveInt, Help("The most unanswered images of one model in one front end.", "Limits")
    ] = 1024
    memory_budget_mb: Annotated[
        PositiveInt | None, Help("The memory for all uploads and CPU decoding.", "Limits")
    ] = None
    max_video_streams: Annotated[
        PositiveInt, Help("The most open video streams, in each worker.", "Limits")
    ] = 256
    max_video_megapixels: Annotated[
        float, Field(gt=0, le=1000), Help("The largest video frame. 4K has 8.8.", "Limits")
    ] = 17
    video_memory_mb: Annotated[
        NonNegativeInt | None,
        Help("The GPU memory for decoding video. The default is a quarter of it.", "Limits"),
    ] = None
    read_timeout: Annotated[PositiveFloat, Help("Seconds that an upload may stall.", "Limits")] = 30
    request_timeout: Annotated[
        PositiveFloat, Help("Seconds that an image may wait and run.", "Limits")
    ] = 60
    hang_timeout: Annotated[
        float, Field(ge=2), Help("Seconds until a stuck process is replaced.", "Limits")
    ] = 30
    load_timeout: Annotated[
        PositiveFloat, Help("Seconds that downloading and building one model may take.", "Limits")
    ] = 3600
    drain_delay: Annotated[
        NonNegativeFloat, Help("Seconds to go on serving after SIGTERM.", "Limits")
    ] = 0

    log_format: Annotated[LogFormat, Help("json writes one object on each line.", "Logs")] = "text"
    log_level: Annotated[LogLevel, Help("The lowest level that is logged.", "Logs")] = "info"
    access_log: Annotated[bool, Help("Log every detection request.", "Logs")] = False

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * MB)

    @property
    def max_pixels(self) -> int:
        return int(self.max_megapixels * 1e6)

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
