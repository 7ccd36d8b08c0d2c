"""Traces of several steps, reference cycles, the printed model, the budget's plot and the flight recorder."""

import contextlib
import gc
import json
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.helpers import curve
from tests.jobs import finish
from torchtitan.config.schema import CommConfig, ProfilingConfig
from torchtitan.launch.ranks import run_ranks
from torchtitan.observe.profiling.cycles import collect_and_log_cycles
from torchtitan.observe.profiling.profiler import Profiler
from torchtitan.watchdog.flight_recorder import leave_flight_record


class Alone:
    rank, device = 0, torch.device("cpu")


def traced(folder, steps, **settings):
    """The steps in each trace, by the step that it is filed under."""
    with contextlib.closing(Profiler(ProfilingConfig(enable_profiling=True, **settings), folder, Alone)) as profiler:
        for step in steps:
            with profiler.step(step), torch.profiler.record_function(f"work {step}"):
                torch.ones(2).sum()
    found = {}
    for path in folder.glob("profile_traces/iteration_*/rank0_trace.json"):
        names = [event.get("name", "") for event in json.loads(path.read_text())["traceEvents"]]
        found[int(path.parent.name.split("_")[1])] = sorted(int(n.split()[1]) for n in names if n.startswith("work "))
    return found


@pytest.mark.parametrize(
    ("steps", "settings", "expected"),
    [
        (range(1, 12), {}, {5: [5], 10: [10]}),
        (range(1, 11), {"profiler_warmup": 3, "profiler_active": 2}, {5: [4, 5], 10: [9, 10]}),
        (range(5, 9), {"profiler_warmup": 2, "profiler_active": 2}, {5: [5]}),
        (range(1, 10), {"profiler_active": 3, "enable_memory_snapshot": True}, {5: [3, 4, 5]}),
    ],
    ids=["default", "back to back", "resumed, and ended in the warm-up", "ended while recording"],
)
def test_the_steps_that_a_trace_holds(tmp_path, steps, settings, expected):
    assert traced(tmp_path, steps, profile_freq=5, **settings) == expected
    assert not torch.autograd._profiler_enabled()


def test_warm_up_prepares_the_profiler_that_many_steps_early(tmp_path, monkeypatch):
    steps, prepared, prepare = [], [], torch.profiler.profile.prepare_trace
    monkeypatch.setattr(
        torch.profiler.profile, "prepare_trace", lambda self: (prepared.append(steps[-1]), prepare(self))
    )
    traced(tmp_path, (steps.append(step) or step for step in range(1, 11)), profile_freq=5, profiler_warmup=2)
    assert prepared == [3, 8]


class Leaky:
    def __init__(self):
        self.itself, self.tensor = self, torch.ones(7, 3)


def test_tensors_in_cycles_are_named_and_freed(caplog):
    while gc.collect():  # what earlier tests have left
        pass
    gc.disable()
    try:
        tensor = weakref.ref(Leaky().tensor)
        collect_and_log_cycles(4)
        collect_and_log_cycles(5)
    finally:
        gc.enable()
    (message,) = caplog.messages
    assert "after step 4" in message and "84 bytes" in message and "float32[7, 3]" in message and "1 Leaky" in message
    assert tensor() is None and not gc.garbage


def test_a_job_with_every_aid_on_keeps_its_curve(tmp_path):
    (tmp_path / "leaks.py").write_text(
        "import torch\n"
        "def leak(module, inputs):\n"
        "    cycle = [torch.ones(10**6)] if hasattr(module, 'layers') else []\n"
        "    cycle.append(cycle)\n"
        "torch.nn.modules.module.register_module_forward_pre_hook(leak)\n"
    )
    job = {"steps": 4, "checkpoint__enable": False, "recompute": "full"}
    aids = {
        "experimental__custom_import": tmp_path / "leaks.py",
        "training__gc_debug": True,
        "model__print_after_conversion": True,
        "activation_checkpoint__early_stop": False,
        "profiling__enable_profiling": True,
        "profiling__profile_freq": 3,
        "profiling__profiler_warmup": 1,
        "profiling__profiler_active": 2,
    }
    log, plain = finish(tmp_path / "aided", **job, **aids), finish(tmp_path / "plain", **job)
    assert curve(tmp_path / "aided") == curve(tmp_path / "plain")
    assert "gc_debug: after step 3" in log and "float32[1000000]" in log and "gc_debug" not in plain
    assert "(wq): Linear(in_features=40, out_features=48" in log and "(wq)" not in plain
    assert "ProfilerStep#2" in (tmp_path / "aided/profile_traces/iteration_3/rank0_trace.json").read_text()


@pytest.mark.slow
def test_the_memory_budget_s_plot(tmp_path):
    job = {"compile__enable": True, "compile__components": "model", "compile__backend": "aot_eager", "steps": 1}
    job["reference"] = True  # the compiler weighs only the operators that it knows to be costly
    job |= {"recompute": "memory_budget", "activation_checkpoint__visualize_memory_budget_pareto": True}
    log = finish(tmp_path, **job, checkpoint__enable=False)
    plots = list(tmp_path.glob("memory_budget_pareto/*.svg"))
    assert plots and all(f"Wrote {plot}" in log and "<svg" in plot.read_text() for plot in plots)


def leave_records(world, dump):
    dist.all_reduce(torch.ones(17))
    for name, settings in {
        "unasked": CommConfig(),
        "prefix": CommConfig(save_traces_file_prefix="r"),
        "upstream": CommConfig(save_traces_folder="comm_traces", save_traces_file_prefix="rank_"),
    }.items():
        leave_flight_record(settings, world, dump, dump / name, 30)


def test_the_flight_record_goes_where_it_is_told(tmp_path):
    run_ranks(2, "cpu", leave_records, tmp_path)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"prefix/r0", "prefix/r1", "comm_traces/rank_0", "comm_traces/rank_1"}
    entries = pickle.loads(Path(tmp_path, "comm_traces/rank_1").read_bytes())["entries"]
    assert any("all_reduce" in entry["profiling_name"] and entry["input_sizes"] == [[17]] for entry in entries)
