from shoal.rpc.outbox import FRAME_BYTES, Outbox
from shoal.v1.cluster_pb2 import Notice


async def test_a_frame_takes_all_that_is_ready_and_large_ones_are_split_in_order():
    outbox = Outbox()
    sizes = [1, 2, FRAME_BYTES, 3, FRAME_BYTES // 2, FRAME_BYTES // 2, 4, 5]
    for size in sizes:
        outbox.put(Notice(outputs=bytes(size)))
    frames = [[len(item.outputs) for item in await outbox.take()] for _ in range(3)]
    assert frames == [sizes[:3], sizes[3:6], sizes[6:]]
