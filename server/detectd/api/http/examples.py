"""An example request and reply for each route, for /docs and /openapi.json.

The tests run every command, and check that the real reply has the shape of the one shown.
"""

from typing import Any, NamedTuple

URL = "http://127.0.0.1:8000"
MODEL = "yolo11n"


class Example(NamedTuple):
    command: str
    reply: Any  # This is JSON, or else a string of plain text.


_BOX = [12.5, 54.0, 318.2, 470.9]
_PREDICTIONS = {
    "success": True,
    "predictions": [
        {"label": "cat", "confidence": 0.92, "x_min": 12, "y_min": 54, "x_max": 318, "y_max": 471}
    ],
}
_INFER = f"""echo '{{"parameters": {{"max_detections": 1}}, "inputs": [{{"name": "image",
    "datatype": "BYTES", "shape": [1, 1], "data": ["'$(base64 -w0 photo.jpg)'"]}}]}}' |
  curl --data-binary @- {URL}/v2/models/{MODEL}/infer"""

EXAMPLES = {
    "/detect": Example(
        f"curl --data-binary @photo.jpg '{URL}/detect?threshold=0.6'",
        {
            "model": MODEL,
            "width": 640,
            "height": 480,
            "detections": [{"label": "cat", "class_id": 15, "score": 0.92, "box": _BOX}],
        },
    ),
    "/models": Example(
        f"curl {URL}/models",
        {
            "models": [
                {
                    "name": MODEL,
                    "labels": ["person", "bicycle", "..."],
                    "input": {"width": 640, "height": 640, "channels": "rgb"},
                    "threshold": 0.5,
                    "backend": "tensorrt",
                }
            ],
            "failed": [],
        },
    ),
    "/healthz": Example(f"curl {URL}/healthz", {"status": "alive"}),
    "/readyz": Example(f"curl {URL}/readyz", {"status": "ready"}),
    "/metrics": Example(f"curl {URL}/metrics", "# TYPE detectd_ready gauge\ndetectd_ready 1.0"),
    "/v1/vision/detection": Example(
        f"curl -F image=@photo.jpg -F min_confidence=0.6 {URL}/v1/vision/detection", _PREDICTIONS
    ),
    "/v1/vision/custom/list": Example(
        f"curl -X POST {URL}/v1/vision/custom/list", {"success": True, "models": [MODEL]}
    ),
    "/v1/vision/custom/{name}": Example(
        f"curl -F image=@photo.jpg {URL}/v1/vision/custom/{MODEL}", _PREDICTIONS
    ),
    "/v2": Example(
        f"curl {URL}/v2",
        {"name": "detectd", "version": "0.4.0", "extensions": ["binary_tensor_data", "..."]},
    ),
    "/v2/health/live": Example(f"curl {URL}/v2/health/live", {"live": True}),
    "/v2/health/ready": Example(f"curl {URL}/v2/health/ready", {"ready": True}),
    "/v2/repository/index": Example(
        f"curl -X POST {URL}/v2/repository/index",
        [{"name": MODEL, "version": "1", "state": "READY"}],
    ),
    "/v2/models/{name}": Example(
        f"curl {URL}/v2/models/{MODEL}",
        {
            "name": MODEL,
            "versions": ["1"],
            "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1, 1]}],
            "outputs": [{"name": "boxes", "datatype": "FP32", "shape": [-1, -1, 4]}],
        },
    ),
    "/v2/models/{name}/config": Example(
        f"curl {URL}/v2/models/{MODEL}/config",
        {
            "name": MODEL,
            "max_batch_size": 64,
            "input": [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}],
            "output": [{"name": "boxes", "data_type": "TYPE_FP32", "dims": [-1, 4]}],
        },
    ),
    "/v2/models/{name}/ready": Example(
        f"curl {URL}/v2/models/{MODEL}/ready", {"name": MODEL, "ready": True}
    ),
    "/v2/models/{name}/infer": Example(
        _INFER,
        {
            "model_name": MODEL,
            "model_version": "1",
            "outputs": [
                {"name": "boxes", "datatype": "FP32", "shape": [1, 1, 4], "data": _BOX},
                {"name": "scores", "datatype": "FP32", "shape": [1, 1], "data": [0.92]},
                {"name": "classes", "datatype": "INT32", "shape": [1, 1], "data": [15]},
                {"name": "count", "datatype": "INT32", "shape": [1, 1], "data": [1]},
            ],
        },
    ),
}
