import asyncio
import struct
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from detectd.api.reader import Reader

LENGTH = struct.Struct(">I")


@settings(deadline=None)
@given(st.lists(st.sampled_from([0, 1, 1020, 1024, 3000]), max_size=6), st.data())
def test_records_come_out_whole_however_they_were_cut(lengths, data):
    records = [bytes((length + at) % 251 for at in range(length)) for length in lengths]
    sent = b"".join(LENGTH.pack(len(record)) + record for record in records)
    cuts = {0, len(sent), *data.draw(st.sets(st.integers(0, len(sent))))}

    async def read(reader):
        await reader.fill(LENGTH.size)
        (length,) = reader.unpack(LENGTH)
        await reader.fill(length)
        return reader.take(length)

    async def send(reader):
        for start, end in pairwise(sorted(cuts)):
            reader.feed(sent[start:end])
            await asyncio.sleep(0)

    async def scenario():
        reader = Reader(timeout=60)
        sender = asyncio.create_task(send(reader))
        assert [await read(reader) for _ in records] == records
        await sender
        assert reader.buffered == 0

    asyncio.run(scenario())
