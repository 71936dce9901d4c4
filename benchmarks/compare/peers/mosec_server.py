"""A Mosec service of one stage. It takes Mosec's own command-line options."""

from typing import Any

from mosec import Server, Worker

from benchmarks.compare.peers.setup import Setup


class Detect(Worker):
    def __init__(self) -> None:
        from benchmarks.compare.peers.pipeline import Pipeline

        super().__init__()
        self._pipeline = Pipeline(Setup.inherited())

    def deserialize(self, data: bytes) -> bytes:
        return bytes(data)  # it is a bytearray

    def forward(self, data: list[bytes]) -> list[Any]:
        return self._pipeline(data)

    def serialize(self, data: Any) -> bytes:
        return data.tobytes()


if __name__ == "__main__":
    setup, server = Setup.inherited(), Server()
    server.append_worker(Detect, num=setup.instances, max_batch_size=setup.max_batch)
    server.run()
