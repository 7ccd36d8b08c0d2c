"""Converts the linears inside the blocks to float8 or MXFP8, through torchao."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from torchtitan.config.schema import MX_KEYS, Config, Float8Config, MxLinearConfig
from torchtitan.errors import InputError, shown
from torchtitan.kernels import compat as kernel_compat
from torchtitan.kernels.linear import with_bias
from torchtitan.kernels.precision import Float8Precision, Precision
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.log import logger
from torchtitan.models.description import ModelDescription
from torchtitan.parallel import compat
from torchtitan.parallel.accumulation import Runner, RunnerWrapper
from torchtitan.runtime.shards import local
from torchtitan.runtime.world import World

_FLOAT8_KEYS = "quantize.linear.float8"
LARGE_ONLY = "auto_filter_small_kn"  # in `filter_fqns`, as torchtitan spells it
_ALIGNMENT = 16


def apply_float8(
    model: nn.Module,
    description: ModelDescription,
    settings: Float8Config,
    device: torch.device,
    dtype: torch.dtype,
    sharded: bool,
) -> None:
    """`sharded` says whether FSDP has anything to gather."""
    recipe = settings.recipe_name or "tensorwise"
    _check_float8_device(settings, recipe, device, dtype)
    torchao = _torchao()
    config = dataclasses.replace(
        torchao.Float8LinearConfig.from_recipe_name(recipe),
        emulate=settings.emulate,
        enable_fsdp_float8_all_gather=settings.enable_fsdp_float8_all_gather and sharded,
    )
    is_large = compat.large_linear_filter(recipe) if LARGE_ONLY in settings.filter_fqns else lambda *_: True

    def chosen(linear: nn.Module, name: str) -> bool:
        return _may_quantize(name, description, settings.filter_fqns) and is_large(linear, name)

    torchao.convert_to_float8_training(model, config=config, module_filter_fn=chosen)


def _may_quantize(linear: str, description: ModelDescription, filters: list[str]) -> bool:
    """Accepts the blocks' matrices. A router stays in float32, and the head stays fused with the loss."""
    param = description.params.get(f"{linear}.weight")
    return param is not None and param.role == "matrix" and not any(part in linear for part in filters)


def float8_linears(model: nn.Module) -> dict[str, Any]:
    from torchao.float8.float8_linear import Float8Linear

    return {name: module for name, module in model.named_modules() if isinstance(module, Float8Linear)}


def float8_precision(linear: Any) -> Precision | None:
    """Returns the precision of a float8 linear, or None for other linears and recipes that also need bfloat16."""
    torchao = sys.modules.get("torchao.float8.float8_linear")  # no linear was converted unless it is imported
    if torchao is None or not isinstance(linear, torchao.Float8Linear):
        return None
    casts = linear.config.cast_config_input, linear.config.cast_config_input_for_grad_weight
    if any(cast.scaling_type.name == "DISABLED" for cast in casts):
        return None
    return Float8Precision(rowwise=casts[0].scaling_granularity.name == "AXISWISE", emulate=linear.config.emulate)


def check_float8_shapes(model: nn.Module, shards: int) -> None:
    """Call it between tensor parallelism and FSDP, when each weight has the shape that its matmuls see."""
    for name, linear in float8_linears(model).items():
        rows, columns = local(linear.weight).shape
        way_out = f"Add {shown(name.rpartition('.')[2])} to {_FLOAT8_KEYS}.filter_fqns"
        if not linear.config.emulate and (rows % _ALIGNMENT or columns % _ALIGNMENT):
            raise InputError(
                f"float8 needs sizes that {_ALIGNMENT} divides, but {name} is {rows} by {columns} on a rank. {way_out}."
            )
        if linear.config.enable_fsdp_float8_all_gather and rows % shards:
            raise InputError(
                f"{_FLOAT8_KEYS}.enable_fsdp_float8_all_gather needs equal shards, but {shards} ranks do not divide "
                f"the {rows} rows of {name}. {way_out}, or set it to false."
            )


class PrecomputingScales(RunnerWrapper):
    """Computes the scales with one all-reduce per step. They last only while the weights do, so loading is safe."""

    def __init__(self, inner: Runner, stages: list[nn.Module]) -> None:
        super().__init__(inner)
        self._stages, self._torchao = stages, _torchao()

    def begin(self) -> None:
        for stage in self._stages:
            self._torchao.precompute_float8_dynamic_scale_for_fsdp(stage)
        super().begin()

    def finish(self) -> None:
        super().finish()
        for stage in self._stages:
            compat.forget_float8_scales(stage)


def _check_float8_device(settings: Float8Config, recipe: str, device: torch.device, dtype: torch.dtype) -> None:
    if settings.emulate:
        return
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(
            f"model.converters asks for float8 ({recipe}), which needs a GPU of compute capability 8.9 or later. "
            f"Remove it, or set {_FLOAT8_KEYS}.emulate = true to try it slowly."
        )
    if recipe != "tensorwise" and dtype != torch.bfloat16:
        raise InputError(
            f'{_FLOAT8_KEYS}.recipe_name = {shown(recipe)} needs training.mixed_precision_param = "bfloat16".'
        )


def _torchao() -> Any:
    with _importing_torchao("float8"):
        return importlib.import_module("torchao.float8")


@contextlib.contextmanager
def _importing_torchao(wanted: str) -> Iterator[None]:
    if importlib.util.find_spec("torchao") is None:
        raise InputError(f"model.converters asks for {wanted}, which needs torchao. Install the `float8` extra.")
    # On every rank, it would warn about optional extensions that are not used here.
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


_TORCHAO = "0.18"


class MXLinear(Wrappable, nn.Linear):
    """A linear in MXFP8, which takes over the parameters of `linear` and casts them inside each matmul."""

    def __init__(self, linear: nn.Linear, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias, self._multiply = linear.weight, linear.bias, multiply

    def reset_parameters(self) -> None:
        """Weights are initialised after sharding, by `models.init`."""

    def compute(self, input: Tensor) -> Tensor:
        return with_bias(self._multiply(input.contiguous(), self.weight), self)


def apply_mx(
    model: nn.Module, description: ModelDescription, settings: MxLinearConfig, device: torch.device, dtype: torch.dtype
) -> None:
    _check_mx_device(settings, device, dtype)
    multiply = _multiplication(settings)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and _may_quantize(name, description, settings.filter_fqns):
            model.set_submodule(name, MXLinear(module, multiply))


def mx_linears(model: nn.Module) -> dict[str, MXLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MXLinear)}


def check_mx_shapes(model: nn.Module, settings: MxLinearConfig) -> None:
    """Call it between tensor parallelism and FSDP, when each weight has the shape that its matmuls see."""
    for name, linear in mx_linears(model).items():
        rows, columns = local(linear.weight).shape
        if rows % settings.multiple or columns % settings.multiple:
            raise InputError(
                f"MXFP8 needs sizes that {settings.multiple} divides, but {name} is {rows} by {columns} on a rank. "
                f"Add {shown(name.rpartition('.')[2])} to {MX_KEYS}.filter_fqns.{settings.way_out(rows, columns)}"
            )


def _check_mx_device(settings: MxLinearConfig, device: torch.device, dtype: torch.dtype) -> None:
    if settings.is_emulated:
        return
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (10, 0):
        raise InputError(
            "model.converters asks for MXFP8, which needs a GPU of compute capability 10.0 or later. "
            f"Remove it, or set {MX_KEYS}.emulate = true to try it slowly."
        )
    if dtype != torch.bfloat16:
        raise InputError('model.converters asks for MXFP8, which needs training.mixed_precision_param = "bfloat16".')


def _multiplication(settings: MxLinearConfig) -> Callable[[Tensor, Tensor], Tensor]:
    kernel = "torch" if settings.is_emulated else settings.mxfp8_dim1_cast_kernel_choice
    with _importing_torchao("MXFP8"):
        if TorchVersion(installed := importlib.metadata.version("torchao")) < _TORCHAO:
            raise InputError(
                f"model.converters asks for MXFP8, which needs torchao {_TORCHAO} or later, but {installed} is "
                "installed. Upgrade it."
            )
        multiply = kernel_compat.mxfp8_linear(settings.is_emulated, settings.rounds_up, kernel)
    if kernel == "cuda" and not kernel_compat.has_mxfp8_cuda_cast():
        raise InputError(
            f'{MX_KEYS}.mxfp8_dim1_cast_kernel_choice = "cuda" needs an extension that this build of torchao could '
            'not load. Use "triton" or "torch".'
        )
    return multiply


def small_linears(model: nn.Module, description: ModelDescription, settings: Float8Config) -> list[str]:
    """Returns the names of the blocks' linears that the filter by size leaves out."""
    _torchao()
    is_large = compat.large_linear_filter(settings.recipe_name or "tensorwise")
    modules = model.get_submodule(description.blocks).named_modules(prefix=description.blocks)
    return [name for name, module in modules if isinstance(module, nn.Linear) and not is_large(module, name)]


def check_filter(config: Config, stages: list[nn.Module], world: World) -> None:
    """Checks the filter against the whole model, which only all ranks together know."""
    if config.model.uses_mx:
        # The default names the head, which another family may call otherwise.
        keys, kind, count = MX_KEYS, "MXFP8", sum(len(mx_linears(stage)) for stage in stages)
        parts = [part for part in config.quantize.linear.mx.filter_fqns if part not in MxLinearConfig().filter_fqns]
    else:
        keys, kind, count = _FLOAT8_KEYS, "float8", sum(len(float8_linears(stage)) for stage in stages)
        parts = [part for part in config.quantize.linear.float8.filter_fqns if part != LARGE_ONLY]
    if not world.sum([count])[0]:
        raise InputError(
            f"{keys}.filter_fqns leaves no linear to compute in {kind}. Shorten it, or empty model.converters."
        )
    modules = world.merge(dict.fromkeys(name for stage in stages for name, _ in stage.named_modules()))
    for part in parts:
        if not any(part in name for name in modules):
            logger.warning(f"note: {part!r} in {keys}.filter_fqns matches no module.")
