"""A peer's settings, which reach its processes as JSON in the environment."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from detectd.models.info import InputSpec

VARIABLE = "PEER_SETUP"
READY = "the pipeline is ready"  # each instance logs it
CANDIDATES = "candidates"  # the network's output: [N, MAX_CANDIDATES, 6], before NMS
MAX_CANDIDATES = 100
MAX_BATCH = 64


class Setup(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: Path
    backend: Literal["tensorrt", "cpu"]  # cpu: to try the benchmark itself without a GPU
    decoder: Literal["nvjpeg", "opencv"] = "nvjpeg"
    instances: PositiveInt = 1
    max_batch: int = Field(MAX_BATCH, ge=1, le=MAX_BATCH)
    wait_us: int = Field(0, ge=0)  # for a batch to fill
    threads: PositiveInt = 1  # of each instance, for OpenCV

    @classmethod
    def inherited(cls) -> Self:
        return cls.model_validate_json(os.environ[VARIABLE])

    @property
    def network(self) -> Path:
        return self.model.with_suffix(".peer.onnx" if self.backend == "cpu" else ".peer.plan")

    @property
    def description(self) -> Path:
        return self.model.with_suffix(".peer.json")


class Exported(BaseModel):
    input: InputSpec
    nms_threshold: float
