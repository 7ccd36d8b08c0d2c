"""The private parts of PyTorch's compiler, FSDP, pipelining and torchao that the transformations need."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.fsdp import FSDPModule

from torchtitan.runtime.seeds import selecting_microbatch

# Blocks differ by activation checkpointing, tensor parallelism and pipeline split points, and each kind is compiled
# for training and for validation. Past its limit, the compiler would leave a block uncompiled.
_KINDS_OF_BLOCK = 64
# For a graph with no collective, of which Inductor would warn that async tensor parallelism found nothing to fuse.
WITHOUT_OVERLAP = {"_micro_pipeline_tp": False}
# On 2.16, a pipeline's schedule cannot end while the replicas still have gradients to all-reduce.
SCHEDULES_END_REDUCED = hasattr(FSDPModule, "finalize_backward")


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    """Returns [ranks, ...], in a form that the compiler traces and whose wait the watchdog recognises."""
    return wait_tensor(torch.ops._c10d_functional.all_gather_into_tensor(x.contiguous()[None], size, group))


def all_to_all(parts: Tensor, group: str) -> Tensor:
    """Sends each rank its part of [ranks, ...], and returns the parts that they sent, in the same form."""
    ones = [1] * len(parts)
    return wait_tensor(torch.ops._c10d_functional.all_to_all_single(parts.contiguous(), ones, ones, group))


def configure_compiler(memory_budget: float, shapes: int) -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    dynamo.recompile_limit = max(dynamo.recompile_limit, _KINDS_OF_BLOCK * shapes)
    dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, dynamo.recompile_limit)
    functorch.activation_memory_budget = memory_budget


def bitwise_options() -> dict[str, Any]:
    """Returns the options with which Inductor's bits follow neither timings, nor threads, nor where it fuses casts."""
    from torch._inductor import config

    wanted = {
        "deterministic": True,
        "emulate_precision_casts": True,
        "emulate_precision_casts_on_saved_tensors": True,
        "shape_padding": False,
        "triton.mix_order_reduction": False,
        "cpp.threads": 1,  # it would divide its sums among the threads
    }
    known = config.get_config_copy()
    return {name: value for name, value in wanted.items() if name in known}


def load_compiler(on_cpu: bool) -> None:
    """Does what the first compilation in a process does before it looks at any graph."""
    from torch._inductor import codecache, compile_fx, cpu_vec_isa  # noqa: F401
    from torch._inductor.fx_passes import fuse_attention, pad_mm, quantization  # noqa: F401

    torch.compiler.list_backends()
    codecache.torch_key()
    if on_cpu or not torch.backends.cuda.is_built():  # it asks for a GPU, after which a fork may be unable to use one
        cpu_vec_isa.pick_vec_isa()


def overlaps_tensor_parallel() -> bool:
    from torch._inductor import config

    return config._micro_pipeline_tp


def compiler_failure(error: BaseException | None) -> str | None:
    """Returns the compiler's message, if it caused `error`. A pipeline wraps what its stages raise."""
    from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

    if isinstance(error, BackendCompilerFailed):
        return repr(error.inner_exception)[:300]
    if isinstance(error, TorchDynamoException):
        return str(error).strip().partition("\n")[0].rstrip(".")[:300]
    return compiler_failure(error.__cause__) if error else None


def compiled_autograd(compiler: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    from torch._dynamo import compiled_autograd

    return compiled_autograd._enable(compiler, dynamic=False)


def finish_fsdp_backward(root: Any) -> None:
    """Runs FSDP's callback for the end of backward, which compiled autograd drops with the last gradients."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def keep_float64_shards(root: nn.Module) -> None:
    """Stops FSDP from narrowing each reduced gradient to its weight's dtype.

    FSDP notes that dtype in its first forward, and again whenever a pipeline's schedule gathers the weights.
    """

    def note_dtypes(group: Any, as_usual: Callable[[], None]) -> None:
        as_usual()
        group._orig_dtype = torch.float64

    for group in _parameter_groups(root):
        group._init_mp_dtypes = functools.partial(note_dtypes, group, group._init_mp_dtypes)


def reduce_pending_gradients(stage: nn.Module) -> None:
    """On 2.16, a unit whose input needs no gradient would add up its terms in bfloat16 until the schedule ends."""
    for group in _parameter_groups(stage):
        if getattr(group, "_post_backward_pending", False):
            state = group._training_state
            group.post_backward()
            group._training_state = state


def forget_forward_passes(root: nn.Module) -> None:
    """FSDP lists each unit's forward passes until a backward pass, so a model that has none would list them forever."""
    for group in _parameter_groups(root):
        group.comm_ctx.post_forward_order.clear()
        group._post_forward_indices.clear()


def _parameter_groups(stage: nn.Module) -> Iterator[Any]:
    for module in stage.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from filter(None, groups)


def overlap_two_reductions(block: Any) -> None:
    """Lets the block's reduce-scatter start right after that of its experts, without making compute wait.

    By itself FSDP waits for one reduce-scatter before it prepares the next, so as to free its input.
    """
    if hasattr(block, "set_reduce_scatter_max_input_buffers"):  # from 2.13
        block.set_reduce_scatter_max_input_buffers(2, recurse=False)
        return
    group = block._get_fsdp_state()._fsdp_param_group
    group.post_backward = functools.partial(_reduce_without_waiting, group, group.post_backward)


def _reduce_without_waiting(group: Any, post_backward: Callable[..., None], *unused: Any) -> None:
    """Hides the reduction in flight from FSDP during `post_backward`. The next unit then waits for both."""
    context = group.comm_ctx
    if hasattr(context, "reduce_scatter_states"):  # 2.12
        earlier, context.reduce_scatter_states = context.reduce_scatter_states, []
        post_backward()
        context.reduce_scatter_states[:0] = earlier
        return
    earlier, context.reduce_scatter_state = context.reduce_scatter_state, None
    post_backward()
    own = context.reduce_scatter_state
    # Both run on one stream, so the later event stands for both. The earlier input only has to stay alive.
    context.reduce_scatter_state = own._replace(reduce_scatter_input=(own[0], earlier)) if own else earlier


@functools.cache
def pipeline_stage_type() -> Any:
    """Returns PyTorch's stage class, patched so that the schedules which split backward are right on every version."""
    from torch.distributed.pipelining import PipelineStage

    # 2.16 advises communicators that are made at their first use. Ours are made at start-up, on purpose.
    advice = logging.getLogger("torch.distributed.pipelining._p2p")
    advice.addFilter(lambda record: "nccl-lazy" not in str(record.msg))
    base: Any = PipelineStage

    class Stage(base):
        around_backward: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

        def __init__(self, *args: Any, rows: int, lowest_trained: int, **kwargs: Any) -> None:
            """`rows` is the size of a microbatch, whose sequences each action selects, since backward may recompute.

            No gradient is computed for, or sent to, a stage before the one with the index `lowest_trained`.
            """
            super().__init__(*args, **kwargs)
            self._microbatch_rows = rows
            self._sends_gradient = self.stage_index > lowest_trained
            self._receives_gradient = self.stage_index >= lowest_trained

        def forward_maybe_with_nosync(self, x: Tensor, **kwargs: Any) -> Any:
            """On 2.11, whatever a stage receives requires a gradient."""
            return super().forward_maybe_with_nosync(x if self._sends_gradient else x.detach(), **kwargs)

        def get_bwd_send_ops(self, *args: Any, **kwargs: Any) -> list[Any]:
            return super().get_bwd_send_ops(*args, **kwargs) if self._sends_gradient else []

        def get_bwd_recv_ops(self, *args: Any, **kwargs: Any) -> list[Any]:
            return super().get_bwd_recv_ops(*args, **kwargs) if self._receives_gradient else []

        def set_local_bwd_input(self, *args: Any, **kwargs: Any) -> None:
            if self._receives_gradient:
                super().set_local_bwd_input(*args, **kwargs)

        def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
            with selecting_microbatch(fwd_chunk_id, self._microbatch_rows):
                return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

        def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
            with selecting_microbatch(bwd_chunk_id, self._microbatch_rows):
                return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

        def _get_init_p2p_neighbors_ops(self) -> list[Any]:
            """Leaves out a neighbour on the same rank, as at the bottom of a V, to which 2.11 would send."""
            return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

        def backward_maybe_with_nosync(self, kind: str, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            graph = _graph_of(tensors["stage_output"]) if kind == "input" else None
            with self.around_backward():
                gradients, weight_groups = super().backward_maybe_with_nosync(kind, tensors, *args, **kwargs)
            if weight_groups:  # they last until the W pass
                weight_groups[0]["graph"] = graph
            return gradients, weight_groups

        def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
            with selecting_microbatch(bwd_chunk_id, self._microbatch_rows):
                super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)
            _widen_gradients(self.submod)

    return Stage


def _graph_of(outputs: Any) -> list[Any]:
    """Keeps the outputs' graph alive. On 2.11, the I pass would free a Python function's node, which W needs."""
    with torch.enable_grad():
        return [output.view_as(output).grad_fn for output in outputs if isinstance(output, Tensor)]


def _widen_gradients(stage: nn.Module) -> None:
    """Moves each gathered weight's gradient, which the W pass may have left in bfloat16, into its float32 sum."""
    for weight in (weight for group in _parameter_groups(stage) for weight in group.fsdp_params):
        if hasattr(weight, "to_accumulated_grad_if_needed"):  # without it, the gradient is float32 already
            weight.accumulate_unsharded_grad_if_needed()
            weight.to_accumulated_grad_if_needed()


def large_linear_filter(recipe: str) -> Callable[[nn.Module, str], bool]:
    """Returns a filter that accepts the linears that torchao has measured to gain from float8."""
    from torchao.float8 import _auto_filter_for_recipe

    return _auto_filter_for_recipe("tensorwise" if recipe == "tensorwise" else "rowwise", filter_fqns=[])


def forget_float8_scales(model: nn.Module) -> None:
    for weight in model.parameters():
        shard: Any = getattr(weight, "_local_tensor", None)
        if hasattr(shard, "_precomputed_scale"):
            shard._precomputed_scale = None
