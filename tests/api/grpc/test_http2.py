"""The gRPC port, frame by frame. The client is h2, which raises if we break the protocol."""

import socket
import struct
from contextlib import contextmanager
from itertools import pairwise

import pytest
from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from detectd.api.grpc import http2
from detectd.api.grpc.call import READ_AHEAD
from harness.server import wait_until
from tests.api.helpers import astronaut, pb


class Peer(H2Connection):
    def __init__(self, client):
        super().__init__(H2Configuration(header_encoding="utf-8"))
        self.socket, self._events = client, []
        self.initiate_connection()
        self.next(events.WindowUpdated)

    def call(self, method="Detect", **metadata):
        id = self.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "test"}
        headers |= {":path": f"/detectd.v1.Detector/{method}", "content-type": "application/grpc"}
        priority = {} if metadata else {"priority_weight": 7}  # h2 cannot split a block with one.
        self.send_headers(id, [*(headers | metadata).items()], **priority)
        return id

    def next(self, kind):
        """Return the next event of this kind."""
        while not (found := [event for event in self._events if isinstance(event, kind)]):
            self.socket.sendall(self.data_to_send())
            data = self.socket.recv(1 << 16)
            assert data, "the server closed the connection"
            self._events += self.receive_data(data)
        self._events.remove(found[0])
        return found[0]


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.grpc_port), 60) as client:
        yield Peer(client)


@pytest.fixture
def peer(server):
    with connected(server) as peer:
        yield peer


def message(**fields):
    data = pb.Frame(image=astronaut(), **fields).SerializeToString()
    return struct.pack(">BI", 0, len(data)) + data


def test_messages_may_be_padded_and_cut_anywhere_and_metadata_may_be_long(peer):
    peer.max_outbound_frame_size = http2.DEFAULT_FRAME_SIZE
    id = peer.call("DetectStream", note="~" * 20_000)
    data = message(id=1) + message(id=2)
    cuts = [0, 1, 3, *range(7, len(data), 9001), len(data)]
    for start, end in pairwise(cuts):
        peer.send_data(id, data[start:end], pad_length=start % 200)
    peer.send_data(id, b"", end_stream=True)
    results = [pb.Result.FromString(peer.next(events.DataReceived).data[5:]) for _ in range(2)]
    assert [(result.id, len(result.detections)) for result in results] == [(1, 1), (2, 1)]
    assert dict(peer.next(events.TrailersReceived).headers)["grpc-status"] == "0"


def test_too_much_metadata_fails_only_its_own_call(peer):
    earlier = peer.call()
    peer.send_data(peer.call(note="~" * 70_000, indexed="by HPACK"), message(), end_stream=True)
    status = dict(peer.next(events.ResponseReceived).headers)
    assert status["grpc-status"] == str(StatusCode.RESOURCE_EXHAUSTED.value[0])
    assert "metadata" in status["grpc-message"]
    for id in (earlier, peer.call(indexed="by HPACK")):
        peer.send_data(id, message(), end_stream=True)
        assert dict(peer.next(events.TrailersReceived).headers)["grpc-status"] == "0"


def test_a_reply_keeps_to_a_small_window_and_to_no_header_table(peer):
    peer.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 10, SettingCodes.HEADER_TABLE_SIZE: 0})
    id = peer.call()
    peer.send_data(id, message(), end_stream=True)
    reply = peer.next(events.DataReceived).data
    assert len(reply) == 10
    peer.increment_flow_control_window(5, id)
    reply += peer.next(events.DataReceived).data
    peer.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1000})
    reply += peer.next(events.DataReceived).data
    assert len(pb.Result.FromString(reply[5:]).detections) == 1


def test_a_call_that_ends_within_a_message_is_refused(peer):
    peer.send_data(peer.call(), message()[:-1], end_stream=True)
    status = dict(peer.next(events.ResponseReceived).headers)
    assert status["grpc-status"] == str(StatusCode.INVALID_ARGUMENT.value[0])
    assert "middle of a message" in status["grpc-message"]


def test_a_cancelled_call_is_counted_and_the_connection_goes_on(server, peer):
    def left():
        return server.metric("detectd_requests_total", protocol="grpc", status=499)

    before, id = left(), peer.call()
    peer.send_data(id, message()[:1000])
    peer.ping(b"12345678")
    assert peer.next(events.PingAckReceived).ping_data == b"12345678"
    peer.reset_stream(id)
    peer.send_data(peer.call(), message(), end_stream=True)
    assert dict(peer.next(events.TrailersReceived).headers)["grpc-status"] == "0"
    assert wait_until(lambda: left() - before) == 1


def test_calls_past_the_announced_limit_are_refused(guarded):
    with connected(guarded) as peer:
        limit = peer.remote_settings.max_concurrent_streams
        del peer.remote_settings[SettingCodes.MAX_CONCURRENT_STREAMS]
        ids = [
            peer.call(authorization=guarded.http.headers["authorization"]) for _ in range(limit + 1)
        ]
        reset = peer.next(events.StreamReset)
        assert (reset.stream_id, reset.error_code) == (ids[-1], ErrorCodes.REFUSED_STREAM)


BROKEN = {
    "window": (
        http2.frame(http2.DATA, 0, 1, bytes(1))
        + http2.FRAME_HEADER.pack(READ_AHEAD << 8 | http2.DATA, 0, 1),
        ErrorCodes.FLOW_CONTROL_ERROR,
    ),
    "long frame": (http2.FRAME_HEADER.pack(1 << 31, 0, 1), ErrorCodes.FRAME_SIZE_ERROR),
    "unopened stream": (http2.frame(http2.DATA, 0, 9, b"x"), ErrorCodes.PROTOCOL_ERROR),
    "padding": (http2.frame(http2.DATA, http2.PADDED, 1, b"\x09"), ErrorCodes.PROTOCOL_ERROR),
    "short ping": (http2.frame(http2.PING, 0, 0, b"x"), ErrorCodes.PROTOCOL_ERROR),
    "header index": (
        http2.frame(http2.HEADERS, http2.END_HEADERS, 3, b"\xff\x7f"),
        ErrorCodes.COMPRESSION_ERROR,
    ),
    "huge metadata": (
        http2.frame(http2.HEADERS, 0, 3, bytes(READ_AHEAD))
        + http2.frame(http2.CONTINUATION, http2.END_HEADERS, 3, b"x"),
        ErrorCodes.PROTOCOL_ERROR,
    ),
    "endless headers": (
        http2.frame(http2.HEADERS, 0, 3) + http2.frame(http2.CONTINUATION, 0, 3) * 100,
        ErrorCodes.PROTOCOL_ERROR,
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_client_that_breaks_the_protocol_is_told_so(peer, case):
    data, code = BROKEN[case]
    peer.call()
    peer.socket.sendall(peer.data_to_send() + data)
    assert peer.next(events.ConnectionTerminated).error_code == code
