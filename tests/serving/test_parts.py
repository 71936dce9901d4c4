"""The parts whose rules a CPU server does not exercise: a GPU's batches, and scarce memory."""

import asyncio
import os
import queue
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.main import get_command

from detectd.cli import app
from detectd.errors import Overloaded, TooLarge
from detectd.host import resources
from detectd.media.frames import FRAME, Payload
from detectd.runtime.interface import Outcome
from detectd.serving import admission, control, policy, sizing, supervisor
from detectd.serving.admission import AdmissionQueue
from detectd.serving.arena import (
    EXPIRED,
    LOST,
    PAGE,
    PINNED_PAGES,
    REGION_PAGES,
    REPLY,
    SLOT,
    SLOT_STRUCT,
    TICKET,
    UNSENT,
    USUAL_PAGES,
    Arena,
)
from detectd.serving.batch_metrics import BatchMetrics
from detectd.serving.batcher import Batcher
from detectd.serving.budget import Budget
from detectd.serving.dispatcher import Dispatcher
from detectd.serving.heap import Heap
from detectd.serving.settings import MB, Settings
from detectd.telemetry.metrics import MetricTable

ROWS = 2000  # more than a page holds


class Echo:
    """A backend and its lanes. Each image's rows all hold its width, and are as many."""

    info = SimpleNamespace(name="echo")
    name = description = "echo"
    max_batch, max_rows, jpeg_pixels, profile_interval = 64, ROWS, 0, 0
    batch_sizes = (1, 2, 4, 8, 16, 32, 48, 64)

    def __init__(self):
        self.lanes = [self] * 4
        self.sizes, self.go = queue.Queue(), threading.Event()

    def run(self, frames, profile):
        self.sizes.put(len(frames))
        self.go.wait()
        rows = np.ones((len(frames), ROWS, 6), np.float32) * frames["width"][:, None, None]
        return Outcome(rows, frames["width"].astype(np.int32), np.zeros(len(frames), np.uint8))


SERVED = control.Served(0, Echo.info, "echo", "echo", 4, 64, ROWS, 0)
PAYLOAD = Payload(b"abc", 1, 1, False, 1, (1, 1))


def descriptors(queue=None):
    """A route's queue."""
    return [os.pipe()[1] if queue is None else os.dup(queue)]


async def ask(dispatcher, route, width):
    payload = PAYLOAD._replace(width=width, upright=(width, 1))
    return await dispatcher.result(await dispatcher.send(route, payload, 0.5, np.inf))


def test_busy_lanes_wait_for_larger_batches_and_each_front_end_gets_its_own_rows(monkeypatch):
    monkeypatch.setattr(policy, "HOLD_SECONDS", np.inf)
    monkeypatch.setattr(policy, "_LONE_PIXELS", 0)
    monkeypatch.setattr(policy, "FILL", (0, 1 / 8, 1 / 2))

    async def scenario():
        backend, arena, (reader, writer) = Echo(), Arena(2), os.pipe()
        pipes = [os.pipe(), os.pipe()]
        batcher = Batcher(
            backend, arena, reader, [p[1] for p in pipes], BatchMetrics(MetricTable(), "echo", 0)
        )
        threads = [
            threading.Thread(target=batcher.serve, args=(backend,), daemon=True) for _ in "1234"
        ]
        for thread in threads:
            thread.start()
        dispatchers = [Dispatcher(arena, region, pipe[0]) for region, pipe in enumerate(pipes)]
        for dispatcher in dispatchers:
            dispatcher.update(control.Routes({0: (SERVED,)}), descriptors(writer))
        os.close(writer)

        tasks = {}
        for dispatcher, widths, batch in [
            (dispatchers[0], [ROWS], 1),  # nothing is running, so it goes alone
            (dispatchers[1], range(1, 4), None),
            (dispatchers[0], range(4, 9), 8),
            (dispatchers[1], range(9, 20), None),
        ]:
            tasks |= {
                w: asyncio.create_task(ask(dispatcher, dispatcher.routes["echo"][0], w))
                for w in widths
            }
            await asyncio.sleep(0.01)
            if batch:
                assert await asyncio.to_thread(backend.sizes.get, timeout=60) == batch
        assert backend.sizes.empty()
        backend.go.set()
        for width, task in tasks.items():
            np.testing.assert_array_equal(await task, np.full((width, 6), width))

        for dispatcher in dispatchers:
            dispatcher.update(control.Routes({}), [])
        for thread in threads:
            thread.join(60)
            assert not thread.is_alive()

    asyncio.run(scenario())


def test_a_lone_ticket_is_written_at_once_and_those_of_a_burst_together():
    async def scenario():
        (reader, writer), replies = os.pipe(), os.pipe()
        dispatcher = Dispatcher(Arena(1), 0, replies[0])
        dispatcher.update(control.Routes({0: (SERVED,)}), descriptors(writer))
        (route,) = dispatcher.routes["echo"]

        async def written_at_once(images):
            tickets = [await dispatcher.send(route, PAYLOAD, 0.5, np.inf) for _ in range(images)]
            written = len(tickets) - len(route.outbox)
            await asyncio.sleep(0)
            assert np.frombuffer(os.read(reader, 1000), TICKET).tolist() == tickets
            os.write(replies[1], np.array([(ticket, 0) for ticket in tickets], REPLY))
            await asyncio.wait(map(dispatcher.future, tickets))
            return written

        return [await written_at_once(images) for images in (1, 1, 1, 2, 2, 2, 1, 1)]

    assert asyncio.run(scenario()) == [0, 1, 1, 1, 0, 0, 0, 1]


def test_lone_images_fail_with_a_status_when_the_queue_is_full_or_closed():
    async def scenario():
        _reader, writer = os.pipe2(os.O_NONBLOCK)
        os.write(writer, bytes(16 * MB))
        dispatcher = Dispatcher(Arena(1), 0, os.pipe()[0])
        dispatcher.update(control.Routes({0: (SERVED,)}), descriptors(writer))
        (route,) = dispatcher.routes["echo"]
        assert [await ask(dispatcher, route, 1) for _ in range(3)] == [EXPIRED] * 3
        dispatcher.update(control.Routes({0: ()}), [])
        assert await ask(dispatcher, route, 1) == UNSENT

    asyncio.run(scenario())


def test_a_slot_is_packed_as_numpy_reads_it():
    values = range(1, 4 + len(FRAME.names))
    packed = SLOT_STRUCT.pack(*values).ljust(SLOT.itemsize, b"\0")
    ((*fields, frame),) = np.frombuffer(packed, SLOT).tolist()
    assert [*fields, *frame] == list(values)


def test_one_workers_death_loses_only_its_own_images():
    async def scenario():
        dispatcher = Dispatcher(Arena(1), 0, os.pipe()[0])
        both = control.Routes({0: (SERVED,), 1: (SERVED,)})
        dispatcher.update(both, descriptors() + descriptors())
        tasks = [asyncio.create_task(ask(dispatcher, r, 1)) for r in dispatcher.routes["echo"]]
        await asyncio.sleep(0.01)
        dispatcher.update(control.Routes({1: (SERVED,)}), descriptors())
        assert await tasks[0] == LOST
        assert not tasks[1].done()
        assert [(route.worker, route.images) for route in dispatcher.routes["echo"]] == [(1, 1)]

    asyncio.run(scenario())


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("max_batch", [1, 5, 64])
def test_an_idle_backend_never_waits_and_no_batch_is_too_large(padded, max_batch):
    sizes = (*(size for size in Echo.batch_sizes if size < max_batch), max_batch)
    backend = SimpleNamespace(batch_sizes=sizes * padded, max_batch=max_batch, lanes=[None] * 6)
    for waiting in range(1, 200):
        sizes = [policy.batch_size(backend, waiting, running, 0) for running in range(6)]
        assert sizes[0] >= 1
        assert policy.batch_size(backend, waiting, 5, policy.HOLD_SECONDS) >= 1
        assert max(sizes) <= min(waiting, max_batch)


def test_beside_running_lanes_a_large_batch_is_one_that_needs_no_padding():
    sizes = (*Echo.batch_sizes, 96, 128)
    backend = SimpleNamespace(batch_sizes=sizes, max_batch=128, lanes=[None] * 3)
    taken = {policy.batch_size(backend, waiting, 1, np.inf) for waiting in range(16, 200)}
    assert taken == {16, 32, 48, 64, 96, 128}


def test_one_lane_answers_a_client_that_sends_one_image_after_another():
    async def scenario():
        backend, arena, (reader, writer), replies = Echo(), Arena(1), os.pipe(), os.pipe()
        backend.go.set()
        lanes_used, run = set(), backend.run
        backend.run = lambda *batch: lanes_used.add(threading.get_ident()) or run(*batch)
        batcher = Batcher(
            backend, arena, reader, [replies[1]], BatchMetrics(MetricTable(), "echo", 0)
        )
        for lane in backend.lanes:
            threading.Thread(target=batcher.serve, args=(lane,), daemon=True).start()
        dispatcher = Dispatcher(arena, 0, replies[0])
        dispatcher.update(control.Routes({0: (SERVED,)}), descriptors(writer))
        for width in range(1, 20):
            rows = await ask(dispatcher, dispatcher.routes["echo"][0], width)
            np.testing.assert_array_equal(rows, np.full((width, 6), width))
        assert len(lanes_used) == 1

    asyncio.run(scenario())


def test_a_message_carries_more_descriptors_than_one_packet_does():
    ours, theirs = map(control.Channel, control.socket_pair())
    reader, writer = os.pipe()
    ours.send("x" * 100_000, [reader] * 299 + [writer])
    message, fds = theirs.receive()
    assert (len(message), len(fds)) == (100_000, 300)
    os.write(fds[-1], b"last")
    assert os.read(fds[0], 4) == b"last"
    for fd in fds:
        os.close(fd)


@pytest.mark.parametrize("patience", [200, 10_000])
def test_at_ten_times_capacity_most_of_the_work_is_still_answered_in_time(monkeypatch, patience):
    """In ticks of 10 ms: ten requests come and one is served, whose answer takes three more."""
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: tick / 100))
    admitted, waiting, running, answered = AdmissionQueue(60, 1024, 1), deque(), deque(), 0
    for tick in range(6000):
        for _ in range(10):
            with suppress(Overloaded):
                admitted.check(capacity=8)
                waiting.append((tick, admitted.join()))
        for requests in (running, waiting):
            while requests and tick - requests[0][0] > patience:
                admitted.leave(requests.popleft()[1], abandoned=True)
        if running and running[0][2] == tick:
            admitted.leave(running.popleft()[1], abandoned=False)
            answered += 1
        if waiting:
            running.append((*waiting.popleft(), tick + 3))
    assert answered > 0.8 * 6000


def test_places_go_to_requests_in_order_and_all_come_back():
    admitted = AdmissionQueue(60, 4, 1)
    running, tiled, gives_up, last = (admitted.join(tiles) for tiles in (1, 2, 0, 0))
    turns = admitted.waiting.copy()
    assert list(turns) == [tiled, gives_up, last]
    with pytest.raises(Overloaded):
        admitted.check(capacity=8)
    admitted.leave(gives_up, abandoned=True)
    assert not any(turn.is_set() for turn in turns.values())
    admitted.leave(running, abandoned=False)
    assert [turn.is_set() for turn in turns.values()] == [True, False, True]
    for request in (tiled, last):
        admitted.leave(request, abandoned=False)
    admitted.check(capacity=8, tiles=3)
    with pytest.raises(Overloaded):
        admitted.check(capacity=8, tiles=4)


def test_holders_that_share_a_budget_cannot_block_each_other_for_good():
    async def scenario():
        budget, held, peaks = Budget(10), {}, []

        async def upload(holder):
            for _ in range(8):
                await budget.take(holder, 1)
                held[holder] = held.get(holder, 0) + 1
                peaks.append(sum(held.values()))
                await asyncio.sleep(0)
            del held[holder]
            budget.release(holder)

        await asyncio.wait_for(asyncio.gather(*map(upload, range(20))), 60)
        assert 10 <= max(peaks) <= 10 + 8

    asyncio.run(scenario())


def test_a_full_heap_serves_its_waiters_in_order():
    async def scenario():
        heap = Heap(region=1)
        pages = [await heap.allocate(PAGE) for _ in range(USUAL_PAGES - 1)]
        assert pages == [REGION_PAGES + page for page in range(USUAL_PAGES) if page != PINNED_PAGES]
        large, small = (asyncio.create_task(heap.allocate(size)) for size in (PAGE + 1, 1))
        for page in (pages[5], pages[9], pages[6]):
            await asyncio.sleep(0)
            heap.free(page)
        assert (await large, await small) == (pages[5], pages[9])

    asyncio.run(scenario())


def test_the_largest_input_fits_beside_other_images_and_a_larger_one_is_refused_at_once():
    async def scenario():
        heap = Heap(region=0)
        for size in (PAGE, 8192 * 8192 * 3 + PAGE, PAGE):
            await heap.allocate(size)
        with pytest.raises(TooLarge, match="smaller input"):
            await heap.allocate(REGION_PAGES * PAGE)
        await heap.allocate(PAGE)

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_busy_models_leave_pages_for_a_quiet_one():
    async def scenario():
        heap = Heap(region=0)
        heap.shared = True
        busy = [asyncio.create_task(heap.allocate(4 * PAGE, name)) for name in "abc" * 600]
        await asyncio.sleep(0)
        assert 0 < sum(task.done() for task in busy) < len(busy)
        await heap.allocate(38 * PAGE, "quiet")

    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize(
    ("cores", "gigabytes", "gpus", "frontends"),
    [(16, 128, 1, 12), (16, 4, 1, 2), (1, 1, 1, 1), (128, 512, 1, 12), (2, 24, 0, 1)],
)
def test_front_ends_fit_the_cores_and_the_memory(monkeypatch, cores, gigabytes, gpus, frontends):
    monkeypatch.setattr(resources, "cores", lambda: cores)
    monkeypatch.setattr(resources, "memory", lambda: gigabytes * 1024 * MB)
    settings = Settings(("model",))
    size = sizing.size(settings, gpus)
    assert size.frontends == frontends
    assert size.frontends * size.memory_budget <= resources.memory() / 4


def test_with_many_cores_and_one_gpu_only_its_front_ends_have_pinned_memory(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 128)
    monkeypatch.setattr(resources, "memory", lambda: 512 * 1024 * MB)
    monkeypatch.setattr(supervisor, "gpu_count", lambda _: 1)
    monkeypatch.setattr(sizing, "total_memory", lambda _: 80 * 1024 * MB)
    arena = supervisor.Supervisor(Settings(("model",), port=0, grpc_port=0), "unused")._arena
    assert sum(size for _, size in arena.pinned()) == 12 * 16 * MB


def test_the_docs_list_every_option_of_serve_and_each_has_its_variable():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    options = [p for p in get_command(app).commands["serve"].params if p.opts[0].startswith("--")]
    assert len(options) > 20
    for option in options:
        assert any(f"`{flag}`" in page for flag in (*option.opts, *option.secondary_opts))
        assert option.envvar == f"DETECTD_{option.name.upper()}"
