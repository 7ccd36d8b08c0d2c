"""Runs the shipped jobs on PyTorch's CUDA build with no GPU, and checks what decides their speed."""

import argparse
import contextlib
import dataclasses
import faulthandler
import fnmatch
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from importlib import metadata
from multiprocessing.connection import Connection
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from scripts.rehearsal.cases import CASES, CONFIGS, EVERY_CASE, Case, Settings
from scripts.rehearsal.checks import Seen
from scripts.rehearsal.gpu import MEMORY_MIB, install_stand_in
from scripts.rehearsal.record import Record
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config, named_device
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError
from torchtitan.formula.auto import MODE, OPTION, resolve_auto
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.work import recompute_interval
from torchtitan.recipe.resolve import Recipe, runnable_recipe
from torchtitan.runtime.environment import set_defaults
from torchtitan.tokenizer.loading import load_tokenizer

SECONDS_FOR_A_RANK = 1800
BLIND_SPOTS = """
What the rehearsal cannot see, since no kernel runs and no other rank exists:
  - Values: the results and rounding of CUDA, cuDNN, Triton and float8 kernels. Every tensor reads as zero.
  - NCCL and symmetric memory: whether they connect, hang or deadlock, and whether the ranks agree on an order.
  - Races between streams, other than the host reading a copy before it has waited at all.
  - Whether cuDNN and cuBLAS have a kernel for a call that PyTorch has accepted.
  - Speed, and whether the compute beside a transfer lasts long enough to hide all of it.
  - The memory of NCCL, of the CUDA context and of the libraries' workspaces.
  - Real data, the hub, the launcher and the watchdog; and any GPU other than an H100.
On a GPU, scripts/gpu_check.sh covers the first five."""


class Rehearsal:
    def __init__(self, scratch: Path, logs: Path, all_layers: bool, first_rank: bool, count: bool = False) -> None:
        self._scratch, self._logs, self._all_layers, self._first_rank = scratch, logs, all_layers, first_rank
        self._count = count
        self._processes: Any = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["torch._dynamo", "scripts.rehearsal.rank"])

    def run(self, case: Case) -> bool:
        try:
            case = self._with_teacher(case) if case.teacher else case
            pp = self._config(case, case.settings, case.ranks).parallelism.pipeline_parallel_degree
        except RunError as error:
            print(f"FAILED {case.name}: {error}", flush=True)
            return False
        stages = [0] if self._first_rank else sorted({0, pp // 2, pp - 1})
        verdicts = [self._run_rank(case, stage * case.ranks // pp) for stage in stages]
        return all(verdicts)

    def _with_teacher(self, case: Case) -> Case:
        """Writes the teacher's checkpoint, and returns the case whose settings name it."""
        folder = self._scratch / f"{case.name}-teacher"
        own = {"checkpoint.create_seed_checkpoint": True, "job.dump_folder": str(folder)}
        config = self._config(case, (case.teacher or {}) | own, 1)
        self._in_process(self._logs / f"{folder.name}.log", "train", config, 0, 1)
        return dataclasses.replace(case, settings=case.settings | {"distillation.teacher": str(folder)})

    def _run_rank(self, case: Case, rank: int) -> bool:
        began, log = time.monotonic(), self._logs / f"{case.name}-rank{rank}.log"
        log.write_text("")
        try:
            if case.before:
                self._in_process(log, "train", self._config(case, case.before, 1), 0, 1)
            config = self._config(case, case.settings, case.ranks)
            record = self._in_process(log, case.command, config, rank, case.ranks, self._count)
            seen = Seen(case, _resolved(config, case.ranks), rank, record)
            summary, complaints, table = seen.summary(), seen.complaints(), seen.work_table()
            cpu = f", {record.cpu_seconds:.0f} s of CPU"
        except RunError as error:
            summary, complaints, table, cpu = "did not finish", [f"{error} See {log}."], "", ""
        shutil.rmtree(self._scratch / case.name, ignore_errors=True)
        title = f"{'FAILED' if complaints else 'ok    '} {case.name}, rank {rank} of {case.ranks}"
        lines = [f"{title}: {summary} ({time.monotonic() - began:.0f} s{cpu})", *complaints]
        print("\n         - ".join(lines) + table, flush=True)
        return not complaints

    def _config(self, case: Case, settings: Settings, ranks: int) -> Config:
        """Returns the case's configuration, with the recomputation that the job would choose at its whole depth."""
        shipped = load_config([f"--job.config_file={CONFIGS / case.file}.toml"], ranks, named_device("H100"))
        own = {"job.dump_folder": str(self._scratch / case.name)} | case.unless_set | settings
        whole = replace(shipped, EVERY_CASE | own)
        chosen = _resolved(whole, ranks).config
        recomputation = {name: getattr(chosen.activation_checkpoint, name.partition(".")[2]) for name in (MODE, OPTION)}
        depth = {} if self._all_layers else {"model.n_layers": max(case.layers, recompute_interval(chosen))}
        return replace(whole, depth | own | recomputation)

    def _in_process(self, log: Path, *arguments: Any) -> Record:
        """Runs a rank in a process of its own, so that a crash or a hang ends only this rank."""
        answer, question = self._processes.Pipe(duplex=False)
        process = self._processes.Process(target=_child, args=(question, log, *arguments))
        process.start()
        question.close()
        try:
            result = answer.recv() if answer.poll(SECONDS_FOR_A_RANK) else f"It took over {SECONDS_FOR_A_RANK} s."
        except EOFError:
            result = "The process crashed."
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        if isinstance(result, str):
            raise RunError(result)
        return result


def _resolved(config: Config, ranks: int) -> Recipe:
    return resolve_auto(
        runnable_recipe(config, ranks, load_tokenizer().vocab_size), DeviceMemory(memory_gib=MEMORY_MIB / 1024)
    )


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _child(answer: Connection, log: Path, *arguments: Any) -> None:
    from scripts.rehearsal.rank import rehearse

    os.setpgrp()  # so that a save's or the compiler's processes end with it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    result: Record | str
    try:
        result = rehearse(*arguments)
    except Exception as error:
        traceback.print_exc()
        result = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    sys.stdout.flush()
    answer.send(result)


def _chosen(patterns: list[str]) -> list[Case]:
    for pattern in patterns:
        if not fnmatch.filter([case.name for case in CASES], pattern):
            raise InputError(f"No case is named {pattern!r}. --list shows them.")
    return [case for case in CASES if not patterns or any(fnmatch.fnmatch(case.name, each) for each in patterns)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/cuda_rehearsal.sh [--torch VERSION]", description=__doc__)
    parser.add_argument("cases", nargs="*", help="names or patterns, such as '405b*'; by default all")
    parser.add_argument("--list", action="store_true", help="print the cases")
    parser.add_argument("--all-layers", action="store_true", help="keep each model's depth, to see its peak memory")
    parser.add_argument("--first-rank", action="store_true", help="of a pipeline, leave out the middle and last ranks")
    parser.add_argument("--count", action="store_true", help="print a step's launches and bytes, by operator")
    parser.add_argument("--jobs", type=int, default=2, choices=range(1, 65), metavar="N", help="cases at once")
    parser.add_argument("--logs", type=Path, default=Path("outputs/cuda_rehearsal"), help="the folder for the logs")
    options = parser.parse_args()
    cases = _chosen(options.cases)
    if options.list:
        print(*(f"{case.name:<26}{case.command:<10}{case.file}.toml, {case.ranks} ranks" for case in cases), sep="\n")
        return 0
    try:
        options.logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--logs {options.logs} cannot be made: {error.strerror}.") from None
    with tempfile.TemporaryDirectory(prefix="cuda-rehearsal-") as scratch:
        install_stand_in(Path(scratch))
        set_defaults()
        # Inductor's passes run anew, unless a cache is named. Triton's goes by each kernel's source, and may stay.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{scratch}/inductor")
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        os.environ.setdefault("TRITON_CACHE_DIR", f"{sys.prefix}/triton-cache")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # A rank is killed once it has answered, so its semaphores are left to the tracker.
        os.environ.setdefault("PYTHONWARNINGS", "ignore::UserWarning:multiprocessing.resource_tracker")
        print(f"Rehearsing {len(cases)} cases on torch {metadata.version('torch')}, as if on H100s.", flush=True)
        rehearsal = Rehearsal(Path(scratch), options.logs, options.all_layers, options.first_rank, options.count)
        with ThreadPool(options.jobs) as pool:
            verdicts = pool.map(rehearsal.run, cases, chunksize=1)
    failed = [case.name for case, passed in zip(cases, verdicts, strict=True) if not passed]
    failures = f" Failed: {' '.join(failed)}" if failed else ""
    print(f"\n{len(cases) - len(failed)} of {len(cases)} cases passed.{failures}")
    print(BLIND_SPOTS)
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
    except KeyboardInterrupt:
        os._exit(130)  # a plain exit would wait for the ranks, which die with this process
