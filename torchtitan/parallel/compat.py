"""The private parts of PyTorch's compiler, FSDP and torchao that the transformations need."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

# Blocks differ by recomputation, tensor-parallel splits and a pipeline's cuts, and each kind is compiled for training
# and for validation. Past its limit, the compiler would leave a block uncompiled.
_KINDS_OF_BLOCK = 64


def configure_compiler(memory_budget: float) -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    dynamo.recompile_limit = max(dynamo.recompile_limit, _KINDS_OF_BLOCK)
    functorch.activation_memory_budget = memory_budget


def compiler_failure(error: BaseException | None) -> str | None:
    """What the compiler's back end said, if it caused `error`. A pipeline wraps what its stages raise."""
    from torch._dynamo.exc import BackendCompilerFailed

    if isinstance(error, BackendCompilerFailed):
        return repr(error.inner_exception)[:300]
    return compiler_failure(error.__cause__) if error else None


def compiled_autograd(compiler: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    from torch._dynamo import compiled_autograd

    return compiled_autograd._enable(compiler, dynamic=False)


def finish_fsdp_backward(root: Any) -> None:
    """FSDP queues this for the end of backward, but compiled autograd drops it, and the last gradients with it."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def widen_gradients(stage: nn.Module) -> None:
    """Moves each gathered weight's gradient into its float32 sum, as FSDP does after a whole backward pass."""
    for module in stage.modules():
        if not isinstance(module, FSDPModule):
            continue
        state: Any = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for weight in (weight for group in groups if group for weight in group.fsdp_params):
            weight.accumulate_unsharded_grad_if_needed()
            weight.to_accumulated_grad_if_needed()


def large_linear_filter(recipe: str) -> Callable[[nn.Module, str], bool]:
    """Passes the linears that torchao has measured to gain from float8."""
    from torchao.float8 import _auto_filter_for_recipe

    return _auto_filter_for_recipe("tensorwise" if recipe == "tensorwise" else "rowwise", filter_fqns=[])


def forget_float8_scales(model: nn.Module) -> None:
    for weight in model.parameters():
        shard: Any = getattr(weight, "_local_tensor", None)
        if hasattr(shard, "_precomputed_scale"):
            shard._precomputed_scale = None
