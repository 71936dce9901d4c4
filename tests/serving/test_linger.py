import asyncio
import math

import pytest

from detectd.host import resources
from detectd.serving import linger
from detectd.serving.arena import Arena
from detectd.serving.linger import Linger

LONE, BUSY, OTHER = (0, True), (0, False), (1, True)


@pytest.mark.parametrize(
    ("cores", "seconds", "writes", "polling"),
    [
        pytest.param(16, math.inf, [LONE] * 3, [True, False], id="one image after another"),
        pytest.param(16, 0, [LONE] * 3, [False, False], id="images far apart"),
        pytest.param(2, math.inf, [LONE] * 3, [False, False], id="few cores"),
        pytest.param(16, math.inf, [LONE] * 3 + [BUSY], [False, False], id="then a burst"),
        pytest.param(16, math.inf, [LONE] * 3 + [OTHER, LONE] * 3, [False, False], id="in turns"),
    ],
)
def test_a_front_end_polls_only_for_the_servers_one_client(
    monkeypatch, cores, seconds, writes, polling
):
    monkeypatch.setattr(resources, "cores", lambda: cores)
    monkeypatch.setattr(linger, "SECONDS", seconds)

    async def scenario():
        arena = Arena(2)
        front_ends = [Linger(Arena(2, arena.fd), region) for region in range(2)]
        for region, lone in writes:
            front_ends[region].sent(lone)
            await asyncio.sleep(0)
        return [each.polling for each in front_ends]

    assert asyncio.run(scenario()) == polling
