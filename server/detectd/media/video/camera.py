"""Reads a camera for ever: a connection that drops or freezes is logged and made again."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from queue import SimpleQueue

from detectd.errors import BadImage
from detectd.media.video.backoff import FIRST_PAUSE_SECONDS, Backoff
from detectd.media.video.demux import Demuxer
from detectd.media.video.locations import without_secrets
from detectd.media.video.packets import Packet, VideoFormat

log = logging.getLogger(__name__)

_READ_AHEAD = 32  # packets


class Camera:
    """Joins all of a camera's connections into one stream of packets.

    Times count from the first packet, and run on through an outage. A packet's id is the
    microsecond of the wall clock at which it arrived.

    A thread of its own does the reading, because FFmpeg cannot be interrupted while it waits.
    """

    def __init__(self, location: str, first: Demuxer, stop: threading.Event) -> None:
        self._location, self._stop = location, stop
        self._name = without_secrets(location)
        self._queue: SimpleQueue[Packet | Exception | None] = SimpleQueue()
        self._room = threading.Semaphore(_READ_AHEAD)
        self._started: float | None = None  # by the monotonic clock
        self._latest = 0.0  # of the packets' times
        self._last_id = 0
        threading.Thread(target=self._run, args=[first], name="detectd-camera", daemon=True).start()

    def packets(self) -> Iterator[Packet]:
        """Yield packets until `stop` is set. A second call carries on where the first left off."""
        format: VideoFormat | None = None
        while isinstance(packet := self._queue.get(), Packet) and not self._stop.is_set():
            self._room.release()
            yield packet._replace(format=None) if packet.format is format else packet
            format = packet.format
        self._queue.put(None)  # for any other call that is waiting
        if isinstance(packet, Exception):
            raise packet

    def wake(self) -> None:
        """Make the reader and `packets` notice at once that `stop` is set."""
        self._room.release()
        self._queue.put(None)

    def _run(self, first: Demuxer) -> None:
        backoff = Backoff(self._stop)
        try:
            cause = self._read(first)
            while backoff.wait(self._name, cause):
                try:
                    demuxer = Demuxer(self._location)
                except BadImage as error:
                    cause = str(error)
                else:
                    log.info("%s: connected again", self._name)
                    cause = self._read(demuxer)
        except Exception as error:
            self._queue.put(error)
        self._queue.put(None)

    def _read(self, demuxer: Demuxer) -> str:
        """Queue one connection's packets, each with its format, and return why they ended."""
        format, connected, offset = None, 0.0, 0.0
        try:
            with closing(demuxer.packets()) as packets:
                for packet in packets:
                    now, shown = time.monotonic(), packet.time
                    if format is None:
                        connected, offset = now, self._offset(now)
                        shown = shown or 0  # the frames of a stream with no times count on from it
                    if not demuxer.has_clock:
                        shown = now - connected
                    format = packet.format or format
                    self._put(packet, format, None if shown is None else offset + shown)
                    if self._stop.is_set():
                        break
        except BadImage as error:
            return str(error)
        return "the camera ended its stream"

    def _offset(self, now: float) -> float:
        """Return the time to give the first frame of a connection that begins now."""
        if self._started is None:
            self._started = now
            return 0
        # A camera that sends what it has buffered runs ahead of our clock.
        return max(now - self._started, self._latest + FIRST_PAUSE_SECONDS)

    def _put(self, packet: Packet, format: VideoFormat | None, shown: float | None) -> None:
        self._latest = max(self._latest, shown or 0)
        self._last_id = max(self._last_id + 1, time.time_ns() // 1000)
        packet = packet._replace(
            time=shown, id=self._last_id, format=format, arrived=time.monotonic()
        )
        self._room.acquire()
        self._queue.put(packet)
