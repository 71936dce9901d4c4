"""Starts and stops the peers."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from abc import abstractmethod
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import httpx
import psutil
from pydantic import ValidationError

from benchmarks import usage
from benchmarks.compare.contender import Contender
from benchmarks.compare.peers.settings import READY, VARIABLE, PeerSettings
from benchmarks.load import endpoints
from benchmarks.load.endpoints import GrpcEndpoint, HttpEndpoint
from harness.server import wait_until

HOST = "127.0.0.1"
START_SECONDS = 90
# These networks fill the GPU. More processes would only share it, and make its batches smaller.
_GPU_BOUND = {
    **{name: {"instances": 3} for name in ("yolo11n", "yolo26n", "yolov5n")},
    # TensorRT-RTX's specialised kernels give wrong scores for VGG's heads.
    "ssd300": {"instances": 2, "specialise": False},
}


class Peer(Contender):
    """Another server, whose options are the fields of `PeerSettings`."""

    needs: tuple[str, ...] = ("torch", "torchvision")
    health: str  # The path that answers with 200 once the server is ready.

    def __init__(self, name: str, model: Path, options: dict[str, Any]) -> None:
        defaults = {"model": model, "instances": 4} | _GPU_BOUND.get(model.stem, {})
        try:
            self.settings = PeerSettings.model_validate(defaults | options)
        except ValidationError as error:
            raise SystemExit(f"--servers has {name!r}: {error}") from None
        if missing := [module for module in self.needs if not find_spec(module)]:
            raise SystemExit(f"{name} needs {', '.join(missing)}; install it, or give --servers")
        super().__init__(name, model, self.settings.model_dump(exclude={"model"}))

    @abstractmethod
    def command(self, folder: Path) -> list[str]:
        """The command that starts the server, which may keep files in `folder`."""

    def preparation(self, cached: bool) -> tuple[str, ...]:
        shared = self.settings.model_dump_json(include={"model", "backend", "specialise"})
        return "-m", "benchmarks.compare.peers.export", shared, *["--cached"] * cached

    def start(self) -> None:
        folder = Path(mkdtemp(dir=self.model.parent))
        self._log = folder / "log"
        self.port, self.grpc_port = _free_ports(2)
        self._http = httpx.Client(base_url=f"http://{HOST}:{self.port}", trust_env=False)
        # Triton needs to find libpython.
        libraries = (sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH"))
        environment = os.environ | {
            VARIABLE: self.settings.model_dump_json(),
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, reversed(libraries))),
            "OPENBLAS_NUM_THREADS": "1",
            **ultralytics_environment(folder),
        }
        with self._log.open("ab") as log:
            command = self.command(folder)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def wait_ready(self) -> None:
        def ready() -> bool:
            log = self.output()
            if self.process.poll() is not None or "Traceback" in log:
                raise RuntimeError("it failed to start")
            with suppress(httpx.TransportError):
                loaded = log.count(READY) >= self.settings.instances
                return loaded and self._http.get(self.health).is_success
            return False

        wait_until(ready, START_SECONDS)

    def stop(self) -> None:
        """Kill the server, since a peer's own shutdown takes seconds."""
        self._http.close()
        if self.process.poll() is None:
            for process in usage.process_tree(self.process.pid):
                with suppress(psutil.NoSuchProcess):
                    # Python's resource tracker must live to remove Mosec's semaphores.
                    if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
        self.process.wait()

    def output(self) -> str:
        return self._log.read_text(errors="replace")


class Triton(Peer):
    """The server in NVIDIA's nvidia-pytriton wheel, with the model in its Python backend."""

    protocols = ("http", "kserve", "kserve-grpc")
    needs = (*Peer.needs, "pytriton")
    health = "/v2/models/detect/ready"

    def command(self, folder: Path) -> list[str]:
        model = folder / "models/detect"
        (model / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1/model.py")
        (model / "config.pbtxt").write_text(_TRITON_CONFIG.format_map(vars(self.settings)))
        home = Path(str(find_spec("pytriton").origin)).with_name("tritonserver")  # type: ignore[union-attr]
        self._regions = f"detectd-{folder.name}-"
        return [
            str(home / "bin/tritonserver"),
            f"--model-repository={model.parent}",
            f"--backend-directory={home / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self._regions}",
            f"--backend-config=python,shm-default-byte-size={32 << 20}",  # It grows slowly.
            *(f"--http-address={HOST}", f"--http-port={self.port}"),
            *(f"--grpc-address={HOST}", f"--grpc-port={self.grpc_port}"),
            "--grpc-infer-allocation-pool-size=1024",
            "--allow-metrics=false",
            "--disable-auto-complete-config",
            "--cuda-memory-pool-byte-size=0:0",
        ]

    def stop(self) -> None:
        super().stop()
        for region in Path("/dev/shm").glob(f"{self._regions}*"):
            region.unlink()

    def endpoint(self, protocol: str) -> HttpEndpoint | GrpcEndpoint:
        if protocol == "kserve-grpc":
            return GrpcEndpoint(f"{HOST}:{self.grpc_port}", "kserve", "detect")
        wrap = endpoints.as_raw_tensor if protocol == "http" else endpoints.as_kserve
        return HttpEndpoint(self._http, "/v2/models/detect/infer", endpoints.read_kserve, wrap)


class Mosec(Peer):
    protocols = ("http",)
    needs = (*Peer.needs, "mosec")
    health = "/"

    def command(self, folder: Path) -> list[str]:
        return [
            *(sys.executable, "-Wignore:IPC data", "-m", "benchmarks.compare.peers.mosec_server"),
            *(f"--address={HOST}", f"--port={self.port}", f"--path={folder / 'sockets'}"),
            f"--wait={self.settings.wait_us // 1000}",
            f"--timeout={1000 * endpoints.TIMEOUT_SECONDS}",
            "--log-level=error",
        ]

    def endpoint(self, protocol: str) -> HttpEndpoint:
        return HttpEndpoint(self._http, "/inference", endpoints.read_floats)


class Ultralytics(Peer):
    protocols = ("http",)
    needs = (*Peer.needs, "ultralytics")
    health = "/openapi.json"

    def preparation(self, cached: bool) -> tuple[str, ...]:
        return ()

    def command(self, folder: Path) -> list[str]:
        return [
            *(sys.executable, "-m", "uvicorn", "benchmarks.compare.peers.ultralytics_server:app"),
            *(f"--host={HOST}", f"--port={self.port}", f"--workers={self.settings.instances}"),
            f"--timeout-worker-healthcheck={START_SECONDS}",
            "--log-level=warning",
        ]

    def endpoint(self, protocol: str) -> HttpEndpoint:
        return HttpEndpoint(self._http, "/detect", endpoints.read_floats)


def ultralytics_environment(folder: Path) -> dict[str, str]:
    """Variables that stop Ultralytics from printing, installing packages or using the network."""
    return {
        "YOLO_AUTOINSTALL": "false",
        "YOLO_VERBOSE": "false",
        "YOLO_OFFLINE": "true",
        "YOLO_CONFIG_DIR": str(folder),
    }


_TRITON_CONFIG = """
backend: "python"
max_batch_size: {max_batch}
input {{ name: "image" data_type: TYPE_UINT8 dims: -1 allow_ragged_batch: true }}
output {{ name: "detections" data_type: TYPE_FP32 dims: [-1, 6] }}
instance_group {{ count: {instances} kind: KIND_CPU }}
dynamic_batching {{ max_queue_delay_microseconds: {wait_us} }}
"""


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]
