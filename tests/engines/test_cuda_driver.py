"""What the TensorRT backend asks of the CUDA driver. It needs no TensorRT, so any NVIDIA GPU runs it."""

import threading

import numpy as np
import pytest

from foredraft import ForedraftError
from foredraft.engines import cuda
from foredraft.engines.bundle.geometry import plan_geometry, power_of_two
from foredraft.engines.gpu.row_mover import RowMover
from foredraft.engines.trt.kv_cache import KvCache

HEADS, HEAD_SIZE, SEQUENCES = 2, 16, 3
SLOT = 2 * HEAD_SIZE  # bytes


@pytest.fixture(params=["stand-in", pytest.param("a real GPU", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    pytest.importorskip("cuda.bindings", reason='needs `pip install ".[tensorrt-rtx]"`')
    if request.param == "stand-in":
        from stand_in_driver import StandInDriver

        StandInDriver(monkeypatch)
    try:
        opened = cuda.Device()
    except ForedraftError as error:
        pytest.skip(str(error))
    with opened:
        yield opened
    opened.close()


def placed(device, array):
    pinned, address = device.allocate_pinned(array.nbytes), device.allocate(array.nbytes)
    pinned[:] = array.ravel()
    device.upload(address, pinned)
    return address


def fetched(device, address, shape):
    pinned = device.allocate_pinned(int(np.prod(shape)))
    device.download(pinned, address)
    device.synchronize()
    return pinned.reshape(shape)


@pytest.mark.parametrize("read_only", [False, True], ids=["in place", "in blocks"])
def test_a_kv_cache_keeps_each_sequences_rows_through_any_rearrangement(device, read_only, caplog):
    layout = {"gpu_type": "float16", "read_only_cache": read_only, "tree_mask": True, "state_width": 20}
    geometry = plan_geometry(vocabulary=9, layers=2, kv_heads=HEADS, head_size=HEAD_SIZE, context=700, **layout)
    cache, random = KvCache(device, geometry, SEQUENCES), np.random.default_rng(0)
    expected = [np.zeros((geometry.tensors, HEADS, 0, SLOT), np.uint8)] * SEQUENCES
    for _ in range(25):
        seq_id, other = random.permutation(SEQUENCES)[:2].tolist()
        start, count = int(random.integers(min(cache.ends[seq_id], 600) + 1)), int(random.choice([1, 7, 64, 256]))
        path = sorted(random.permutation(count)[:9].tolist())
        rows = random.integers(256, size=(geometry.tensors, HEADS, count, SLOT), dtype=np.uint8)
        cache.gather([seq_id])
        cache.fit(min(max(power_of_two(start + count), 256), geometry.capacity) if read_only else geometry.capacity)
        cache.store(seq_id, start, count, cuda.Box(placed(device, rows), rows[0].nbytes, rows[0, 0].nbytes))
        if pairs := [(start + row, start + place) for place, row in enumerate(path) if row != place]:
            cache.move(seq_id, pairs)
        expected[seq_id] = np.concatenate([expected[seq_id][:, :, :start], rows[:, :, path]], axis=2)
        cache.ends[seq_id] = start + len(path)
        if random.random() < 0.3:
            cache.copy(seq_id, other, cache.ends[seq_id])
            expected[other] = expected[seq_id]
        for each, held in enumerate(expected):
            for tensor, address in enumerate(cache.addresses(cache.lanes[each])):
                slots = cache.span if tensor < 2 * geometry.layers else geometry.capacity
                found = fetched(device, address, (HEADS, slots, SLOT))
                np.testing.assert_array_equal(found[:, : held.shape[2]], held[tensor])
    assert not caplog.records  # the driver compiled the kernel that moves rows


def test_a_captured_graph_reads_its_input_anew_at_each_launch_from_any_thread(device):
    shape = (1, HEADS, 8, SLOT)
    given, returned = device.allocate_pinned(HEADS * 8 * SLOT), device.allocate_pinned(HEADS * 8 * SLOT)
    address, mover = device.allocate(given.nbytes), RowMover(device)

    def enqueue():
        device.upload(address, given)
        mover.move(cuda.Box(address, HEADS * 8 * SLOT, 8 * SLOT), 1, HEADS, SLOT, [(3, 1), (6, 2)])
        device.download(returned, address)

    def launch():
        with device:
            device.launch(captured.executable)
            device.synchronize()

    captured = device.capture(enqueue)
    for seed in range(3):
        given[:] = np.random.default_rng(seed).integers(256, size=given.shape)
        thread = threading.Thread(target=launch)
        thread.start()
        thread.join()
        np.testing.assert_array_equal(returned.reshape(shape), given.reshape(shape)[:, :, [0, 3, 6, 3, 4, 5, 6, 7]])


def test_a_capture_that_fails_leaves_the_stream_usable(device):
    assert device.capture(device.synchronize) is None
    data = np.arange(200, dtype=np.uint8)
    np.testing.assert_array_equal(fetched(device, placed(device, data), data.shape), data)


def test_too_large_an_allocation_names_its_size_and_leaves_the_gpu_usable(device):
    with pytest.raises(ForedraftError, match=r"out of memory \(cuMemAlloc of"):
        device.allocate(2 * cuda.free_gpu_memory() + (1 << 40))
    assert device.allocate(256) % 256 == 0
