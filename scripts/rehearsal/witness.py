"""Watches one rank: its kernels, its waits for the device, its collectives, and the first use of each connection."""

import contextlib
import ctypes
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from scripts.rehearsal import compat
from scripts.rehearsal.gpu import LIBRARY
from scripts.rehearsal.record import Collective, Record
from scripts.rehearsal.streams import Streams
from scripts.rehearsal.tally import Tally
from scripts.rehearsal.timeline import Kind
from torchtitan.evaluation.tasks.likelihood import Likelihoods
from torchtitan.kernels.exact_sums import GradientGrid
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.parallel.accumulation import WholeModel
from torchtitan.parallel.forward_only import Scorer
from torchtitan.parallel.pipeline import Pipeline
from torchtitan.planning.dry_run.compat import group_of, wrapped
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.shards import local
from torchtitan.training import job
from torchtitan.training.step import TrainStep

Arguments = dict[str, Any]

_COLLECTIVES = {
    "all-reduce": ("allreduce_", "allreduce_coalesced_"),
    "all-gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce-scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all-to-all": ("alltoall_", "alltoall_base_"),
    "collective": ("broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
}
_LARGE_BYTES = 2**20
_BY_SIZE = ("all-reduce", "all-gather", "reduce-scatter")  # NCCL has several algorithms for these
_FUSED = {
    "fused_all_gather_matmul": "gathers",
    "fused_all_gather_scaled_matmul": "gathers",
    "fused_matmul_reduce_scatter": "scatters",
    "fused_scaled_matmul_reduce_scatter": "scatters",
}
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_GO_BETWEENS = ("scripts/rehearsal/", "torch/cuda/", "torchtitan/runtime/device.py")
_HALF = (torch.bfloat16, torch.float16)


class Witness:
    def __init__(self, recipe: Recipe, device: torch.device, steps: int, count: bool = False) -> None:
        """Watches a run of that many `steps`. With none, the whole run counts as steady."""
        self.record, self._shape, self._tp = Record(), recipe.shape, recipe.layout.tp
        self._steps, self._begun, self._takes_snapshots = steps, 0, recipe.config.fault_tolerance.enable
        self._steady, self._starting, self._batched = not steps, True, False
        self._device, self._streams, self._tracing, self._in_tasks = device, Streams(), False, False
        self._connections: set[str] = set()
        self._tally = Tally(self.record.work) if count else None
        self._launches = 0
        self._listener = _LISTENER(self._hear)

    @contextlib.contextmanager
    def watching(self) -> Iterator[Record]:
        """Watches the block. Call it once in a process, since the kernels stay wrapped."""
        for kind, names in _COLLECTIVES.items():
            for name in names:
                compat.around_kernel(f"c10d::{name}", functools.partial(self._collective, kind))
        self._before("c10d::send", functools.partial(self._transfer, "dst"))
        self._before("c10d::recv_", functools.partial(self._transfer, "src"))
        for name in ("cudnn", "flash", "efficient"):
            operator = f"aten::_scaled_dot_product_{name}_attention"
            self._before(operator, functools.partial(self._attention, name, "forward"))
            self._before(f"{operator}_backward", functools.partial(self._attention, name, "backward"))
        for name, kind in _FUSED.items():
            self._before(f"symm_mem::{name}", functools.partial(self._fused, kind))
        for name in ("mul", "mul_", "div", "div_"):
            self._before(f"aten::{name}.Tensor", self._scaling)
        self._before("aten::cat", self._cat)
        self._before("aten::mm", self._mm)
        self._before("aten::_grouped_mm", lambda arguments: self._computes())
        if self._takes_snapshots:
            self._before("aten::copy_", self._copy)

        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(LIBRARY), "listener")
        slot.value = ctypes.cast(self._listener, ctypes.c_void_p).value
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, slot, "value", None)
            stack.enter_context(wrapped(TrainStep, "__call__", self._stepping))
            stack.enter_context(wrapped(ModelOptimizer, "update", self._updating))
            stack.enter_context(wrapped(GradientGrid, "round", self._rounding))
            stack.enter_context(wrapped(dist, "batch_isend_irecv", self._batching))
            stack.enter_context(wrapped(Likelihoods, "score", self._scoring_tasks))
            stack.enter_context(wrapped(job, "_compile_now", self._warming_up))
            for runner, method in ((WholeModel, "run"), (Pipeline, "run"), (Scorer, "__call__")):
                stack.enter_context(wrapped(runner, method, self._ending_start_up))
            yield self.record
        self.record.connections, self.record.peak_bytes = len(self._connections), torch.cuda.max_memory_reserved()
        self.record.collectives, self.record.exposed = len(self._streams.collectives), self._streams.exposed()

    def _before(self, operator: str, note: Callable[[Arguments], None]) -> None:
        def noted(run: Callable[[], Any], arguments: Arguments) -> Any:
            note(arguments)
            return run()

        compat.around_kernel(operator, noted)

    def _stepping(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a step. What the loop does between two steady steps counts too."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._begun += 1
            self._steady = self._begun > 1
            self._tracing = self._begun == self._steps
            with contextlib.ExitStack() as stack:
                if self._tracing:
                    stack.enter_context(self._streams.tracing())
                if self._tracing and self._tally:
                    stack.enter_context(self._tally.counting())
                result = step(*args, **kwargs)
            self._tracing = False
            self.record.steady_steps += self._steady
            self._steady &= self._begun < self._steps
            return result

        return watched

    def _scoring_tasks(self, score: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._in_tasks = True
            try:
                return score(*args, **kwargs)
            finally:
                self._in_tasks = False

        return watched

    # Connections

    def _ending_start_up(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Ends start-up before the first forward pass, and before a later stage waits for its first input."""

        def ended(*args: Any, **kwargs: Any) -> Any:
            self._starting = False
            result = run(*args, **kwargs)
            self._streams.note(Kind.END_OF_PASS)
            return result

        return ended

    def _warming_up(self, warm_up: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler's warm-up runs passes, in which nothing may connect. Start-up goes on after it."""

        def resumed(*args: Any, **kwargs: Any) -> Any:
            result = warm_up(*args, **kwargs)
            self._starting = True
            return result

        return resumed

    def _batching(self, batch: Callable[..., Any]) -> Callable[..., Any]:
        def batched(*args: Any, **kwargs: Any) -> Any:
            self._batched = True
            try:
                return batch(*args, **kwargs)
            finally:
                self._batched = False

        return batched

    def _collective(self, kind: str, run: Callable[[], Any], arguments: Arguments) -> Any:
        if (group := group_of(arguments)).size() == 1:
            return run()
        self._use(_described(group))
        if kind == "all-to-all":  # NCCL connects each pair for it, apart from its rings and trees
            self._use(f"all-to-all in {_described(group)}")
        size = max(sum(x.nbytes for x in tree_leaves(each) if isinstance(x, Tensor)) for each in arguments.values())
        if size < _LARGE_BYTES:
            return run()
        if kind in _BY_SIZE:
            self._use(f"a large {kind} in {_described(group)}")
        if not self._tracing:
            return run()
        collective = Collective(kind, group.group_desc, size, _caller())
        return self._streams.launch(collective, run, arguments.get("async_op", True))

    def _transfer(self, role: str, arguments: Arguments) -> None:
        """A batch goes through the group's own communicator. A single transfer makes one for the pair."""
        group = group_of(arguments)
        peer = f"rank {dist.get_global_rank(group, arguments[role])} in {_described(group)}"
        if self._batched:
            self._use(_described(group))
        self._use(f"{'batched' if self._batched else 'unbatched'} transfers with {peer}")

    def _use(self, connection: str) -> None:
        if connection not in self._connections and not self._starting:
            self.record.late_connections[connection] = _caller()
        self._connections.add(connection)

    # Kernels

    def _hear(self, kind: bytes, detail: bytes) -> None:
        self._launches += kind not in (b"context", b"build", b"wait")
        if kind == b"kernel":
            if self._tally:
                self._tally.launches += 1
            if detail.startswith((b"cublas", b"cudnn")):
                self._computes()
            return
        record, name = self.record, detail.decode()
        if kind == b"context":
            if int(name) != self._device.index:
                record.other_gpus[name] = f"{_caller()}, on thread {threading.current_thread().name}"
            return
        if kind == b"build" and self._in_tasks:
            record.task_builds[name] += 1
        record.cubins += kind == b"build" and "cubin" in name
        if not (self._steady and _is_training_thread()):
            return
        if kind == b"wait":
            record.waits[_caller(), name] += 1
        elif kind == b"build":
            record.builds[name] += 1
        else:
            record.triton_launches += 1
            if "argmax" in name:  # a kernel's name lists the operators that were fused into it
                record.choosing["backward" if compat.in_backward() else "forward"] += 1
            if name.startswith("triton_tem_") and "flex_attention" in name:
                self._computes()
                record.attention["flex", "backward" if "flex_attention_backward" in name else "forward"] += 1

    def _rounding(self, round_term: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def counted(*args: Any, **kwargs: Any) -> Tensor:
            before = self._launches
            term = round_term(*args, **kwargs)
            if self._steady:
                self.record.roundings[self._launches - before] += 1
            return term

        return counted

    def _computes(self) -> None:
        if self._tracing:
            self._streams.note(Kind.COMPUTE)

    def _attention(self, name: str, direction: str, arguments: Arguments) -> None:
        self._computes()
        if self._in_tasks:
            self.record.task_attention[name] += 1
        if self._steady:
            self.record.attention[name, direction] += 1

    def _fused(self, kind: str, arguments: Arguments) -> None:
        if self._steady:
            self.record.fused[f"{'backward' if compat.in_backward() else 'forward'}_{kind}"] += 1
            if kind == "gathers":
                self.record.gathered_dtypes.add(str(arguments["A"].dtype).removeprefix("torch."))

    def _scaling(self, arguments: Arguments) -> None:
        tensors = [value for value in arguments.values() if isinstance(value, Tensor) and value.is_cuda]
        if any(x.ndim and x.dtype in _HALF for x in tensors) and any(not x.ndim and x.itemsize > 2 for x in tensors):
            self._fault("a float32 factor is rounded to bfloat16")

    def _cat(self, arguments: Arguments) -> None:
        parts = arguments["tensors"]
        if not arguments.get("dim") and all(x.requires_grad and x.shape[1:] == (self._shape.dim,) for x in parts):
            self._fault("weights are copied to be joined")

    def _mm(self, arguments: Arguments) -> None:
        result = len(arguments["self"]), arguments["mat2"].size(1)
        if result == (self._shape.vocab_size // self._tp, self._shape.dim):
            self._fault("a chunk of the loss makes a temporary as large as the output layer")

    def _copy(self, arguments: Arguments) -> None:
        """The snapshot's thread may wait for a few counters, such as that of skipped steps."""
        source = arguments["src"]
        if threading.current_thread().name.startswith("snapshot") and source.is_cuda and source.nbytes > 1024:
            self.record.snapshot_copies += 1
            if torch.cuda.current_stream(source.device) == torch.cuda.default_stream(source.device):
                self._fault("a snapshot is copied on the step's stream")
            if not (arguments["self"].is_pinned() and arguments.get("non_blocking")):
                self._fault("a snapshot's copy blocks, or goes to memory that is not pinned")

    def _updating(self, update: Callable[..., None]) -> Callable[..., None]:
        def checked(optimizer: ModelOptimizer, names: list[str], *args: Any, **kwargs: Any) -> None:
            grads = [local(grad) for name in names if (grad := optimizer.weights[name].grad) is not None]
            if any(grad.is_cpu and grad.isnan().any() for grad in grads):
                self._fault("a gradient is read while it is still being copied to the host")
            update(optimizer, names, *args, **kwargs)

        return checked

    def _fault(self, what: str) -> None:
        self.record.faults.add(f"{what}, at {_caller()}")


def _described(group: dist.ProcessGroup) -> str:
    return f"group {group.group_name} ({group.group_desc}, {group.size()} ranks)"


def _is_training_thread() -> bool:
    """Whether this is the main thread, or autograd's, which Python did not start. A save's thread may wait."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or thread.name.startswith("Dummy")


def _caller() -> str:
    """Names the innermost line of Python that is no wrapper and, if that is a library's, the innermost of ours."""
    places = [
        f"{frame.filename.rpartition('site-packages/')[2].removeprefix(f'{Path(__file__).parents[2]}/')}:{frame.lineno}"
        for frame in reversed(traceback.extract_stack())
    ]
    places = [place for place in places if not place.startswith(_GO_BETWEENS)]
    ours = [place for place in places if place.startswith("torchtitan/")]
    return " from ".join(dict.fromkeys([*places[:1], *ours[:1]])) or "autograd's engine"
