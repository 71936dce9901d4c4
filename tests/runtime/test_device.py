"""Which cards and drivers are refused."""

from importlib.util import find_spec

import pytest

from detectd.errors import BackendError
from detectd.runtime.gpu import device
from detectd.runtime.gpu.device import Card, Driver, Gpu, count_gpus

PASCAL, VOLTA, TURING = Card("GTX 1080", (6, 1)), Card("V100", (7, 0)), Card("Tesla T4", (7, 5))

pytestmark = pytest.mark.skipif(
    not (find_spec("tensorrt") or find_spec("tensorrt_rtx")), reason="needs a TensorRT extra"
)


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        (Driver(13_000, [PASCAL]), r"GTX 1080 has compute capability 6\.1.*7\.5.*--backend cpu"),
        (Driver(12_080, [VOLTA]), r"V100 has compute capability 7\.0"),
        (Driver(12_040, [TURING]), r"Tesla T4 supports CUDA 12\.4.*driver 580"),
    ],
)
def test_an_old_card_or_driver_is_refused_by_name(driver, message, monkeypatch):
    monkeypatch.setattr(device, "_query_driver", lambda: driver)
    with pytest.raises(BackendError, match=message):
        count_gpus(required=False)


def test_an_old_card_beside_a_newer_one_is_refused_only_when_it_is_opened(monkeypatch):
    monkeypatch.setattr(device, "_query_driver", lambda: Driver(13_000, [TURING, PASCAL]))
    assert count_gpus(required=True) == 2
    with pytest.raises(BackendError, match=r"GTX 1080.*CUDA_VISIBLE_DEVICES"):
        Gpu(1)
    with pytest.raises(BackendError, match="no GPU 2"):
        Gpu(2)


@pytest.mark.gpu
def test_the_driver_describes_the_card_as_cuda_does():
    import pycuda.driver as cuda

    cuda.init()
    first = cuda.Device(0)
    driver = device._query_driver()
    assert driver.cuda == cuda.get_driver_version()
    assert driver.cards[0] == (first.name(), first.compute_capability(), first.total_memory())
