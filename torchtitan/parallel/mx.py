"""MXFP8 for the linears inside the blocks, through torchao. Each run of 32 values has a power of two as its scale.

The weights stay plain parameters, and are cast inside each matmul. So sharding and checkpoints see nothing of it.
"""

import importlib.metadata
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from torchtitan.config.quantize import MX_KEYS, MxLinear
from torchtitan.errors import InputError, shown
from torchtitan.kernels import compat
from torchtitan.kernels.linear import with_bias
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.float8 import importing_torchao, may_quantize
from torchtitan.runtime.shards import local

_TORCHAO = "0.18"


class MXLinear(Wrappable, nn.Linear):
    """Takes over the parameters of `linear`. Fused projections and async tensor parallelism call it as it is."""

    def __init__(self, linear: nn.Linear, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias, self._multiply = linear.weight, linear.bias, multiply

    def reset_parameters(self) -> None:
        """Weights are initialised after sharding, by `models.init`."""

    def compute(self, input: Tensor) -> Tensor:
        return with_bias(self._multiply(input.contiguous(), self.weight), self)


def apply_mx(
    model: nn.Module, plan: ShardingPlan, settings: MxLinear, device: torch.device, dtype: torch.dtype
) -> None:
    _check_device(settings, device, dtype)
    multiply = _multiplication(settings)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and may_quantize(name, plan, settings.filter_fqns):
            model.set_submodule(name, MXLinear(module, multiply))


def mx_linears(model: nn.Module) -> dict[str, MXLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MXLinear)}


def check_mx_shapes(model: nn.Module, settings: MxLinear) -> None:
    """After tensor parallelism and before FSDP, when each weight has the shape that its matmuls see."""
    for name, linear in mx_linears(model).items():
        rows, columns = local(linear.weight).shape
        if rows % settings.multiple or columns % settings.multiple:
            raise InputError(
                f"MXFP8 needs sizes that {settings.multiple} divides, but {name} is {rows} by {columns} on a rank. "
                f"Add {shown(name.rpartition('.')[2])} to {MX_KEYS}.filter_fqns.{settings.way_out(rows, columns)}"
            )


def _check_device(settings: MxLinear, device: torch.device, dtype: torch.dtype) -> None:
    if settings.is_emulated:
        return
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (10, 0):
        raise InputError(
            "model.converters asks for MXFP8, which needs a GPU of compute capability 10.0 or later. "
            f"Remove it, or set {MX_KEYS}.emulate = true to try it slowly."
        )
    if dtype != torch.bfloat16:
        raise InputError('model.converters asks for MXFP8, which needs training.mixed_precision_param = "bfloat16".')


def _multiplication(settings: MxLinear) -> Callable[[Tensor, Tensor], Tensor]:
    kernel = "torch" if settings.is_emulated else settings.mxfp8_dim1_cast_kernel_choice
    with importing_torchao("MXFP8"):
        if TorchVersion(installed := importlib.metadata.version("torchao")) < _TORCHAO:
            raise InputError(
                f"model.converters asks for MXFP8, which needs torchao {_TORCHAO} or later, but {installed} is "
                "installed. Upgrade it."
            )
        multiply = compat.mxfp8_linear(settings.is_emulated, settings.rounds_up, kernel)
    if kernel == "cuda" and not compat.has_mxfp8_cuda_cast():
        raise InputError(
            f'{MX_KEYS}.mxfp8_dim1_cast_kernel_choice = "cuda" needs an extension that this build of torchao could '
            'not load. Use "triton" or "torch".'
        )
    return multiply
