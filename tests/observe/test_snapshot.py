"""Memory snapshots on a CPU."""

import json
import pickle
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.cuda import _memory_viz

from tests.jobs import finish
from torchtitan.observe.profiling.compat import MemoryEvent, memory_events
from torchtitan.observe.profiling.snapshot import SEGMENT_GAP, cpu_snapshot


def replay(snapshot):
    """Undoes the trace as the viewer does, and checks each state. Returns the sizes that were live at the start."""
    live, spans = {}, []
    for segment in snapshot["segments"]:
        address = segment["address"]
        for block in segment["blocks"]:
            assert block["size"] > 0
            if block["state"] == "active_allocated":
                live[address] = block["size"]
            address += block["size"]
        assert address == segment["address"] + segment["total_size"]
        spans.append((segment["address"], address))
    (trace,) = snapshot["device_traces"]
    for event in reversed(trace):
        start, end = event["addr"], event["addr"] + event["size"]
        assert any(low <= start < end <= high for low, high in spans)
        if event["action"] == "alloc":
            assert live.pop(start) == event["size"]
        elif event["action"] == "free_completed":
            assert all(end <= other or other + size <= start for other, size in live.items())
            live[start] = event["size"]
    return live


def actions(snapshot, size):
    return [event for event in snapshot["device_traces"][0] if event["size"] == size]


def snapshot_of(work):
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        work()
    return cpu_snapshot(memory_events(profile))


def test_holds_the_older_tensors_and_each_allocation_with_its_operators():
    weight = torch.ones(30, 50)

    def double():
        weight[0].sum()
        return weight.t().double()

    snapshot = snapshot_of(double)
    assert replay(snapshot)[weight.data_ptr()] == 6000
    result = actions(snapshot, 12000)
    assert [event["action"] for event in result] == ["alloc", "free_requested", "free_completed"]
    assert [frame["name"] for frame in result[0]["frames"]][-2:] == ["aten::_to_copy", "aten::to"]
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "11.7KiB" in _memory_viz.trace(snapshot)


def test_a_block_that_another_thread_freed_ends_when_its_place_is_taken():
    def hand_over():
        for _ in range(100):
            thread = threading.Thread(target=[torch.ones(1000).add_(1)].clear)
            thread.start()
            thread.join()

    snapshot = snapshot_of(hand_over)
    replay(snapshot)
    addresses = [event["addr"] for event in actions(snapshot, 4000) if event["action"] == "alloc"]
    assert len(addresses) == 100


ADDRESSES = st.builds(lambda region, offset: 2 * SEGMENT_GAP * region + offset, st.integers(0, 2), st.integers(1, 30))
EVENTS = st.builds(MemoryEvent, st.sampled_from(["alloc", "free", "use"]), ADDRESSES, st.integers(1, 12))


@given(st.lists(EVENTS, min_size=25))  # enough for blocks to collide
def test_any_events_give_a_consistent_history_with_every_allocation(events):
    snapshot = cpu_snapshot(events)
    assert replay(snapshot).keys() <= {event.address for event in events if event.kind == "use"}
    found = [(event["addr"], event["size"]) for event in snapshot["device_traces"][0] if event["action"] == "alloc"]
    assert found == [(event.address, event.size) for event in events if event.kind == "alloc"]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("layout", [{"replicate": 2}, {"shard": 2, "tp": 2}, {"pp": 2, "cp": 2}], ids=str)
def test_every_rank_writes_a_snapshot_and_a_trace_at_every_step(tmp_path, layout):
    profiling = {"profiling__enable_memory_snapshot": True, "profiling__enable_profiling": True}
    finish(tmp_path, **profiling, **layout, profiling__profile_freq=1, steps=2, checkpoint__enable=False)
    files = list(tmp_path.glob("memory_snapshot/iteration_*/rank*_memory_snapshot.pickle"))
    traces = list(tmp_path.glob("profile_traces/iteration_*/rank*_trace.json"))
    assert len(files) == len(traces) == 2 * 2 ** len(layout)
    for file in files:
        snapshot = pickle.loads(file.read_bytes())
        assert snapshot["device_traces"][0]
        assert replay(snapshot)
    assert all(json.loads(trace.read_bytes())["traceEvents"] for trace in traces)
