"""Refuses the settings with which `training.bitwise` could not keep its promise."""

from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.kernels.options import PLUGGED_IN
from torchtitan.models.description import ModelDescription
from torchtitan.models.specs.attention import AttentionSpec, LatentAttentionSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.optim.rules.specs import BUILT_IN, rule_name

# The rounding of 4,096 terms to the gradients' grid adds up to about 4e-12, which Adam must not scale up.
LEAST_EPS = 1e-10
_PLUGIN = "a plugin's code may round differently for each number of threads or size of shard"


def check_bitwise(config: Config, description: ModelDescription) -> None:
    if config.training.bitwise and (found := _obstacle(config, description) or _plugin_obstacle(config, description)):
        setting, reason, way_out = found
        raise InputError(f"training.bitwise cannot keep the bits with {setting}: {reason}. {way_out}")


def _obstacle(config: Config, description: ModelDescription) -> tuple[str, str, str] | None:
    """Returns the setting, the reason and the way out."""
    either_one = "Keep one of them."
    if config.model.uses_float8 or config.model.uses_mx:
        reason = "the scales of float8 and MXFP8 may follow the shards, and their kernels have not been compared"
        return f"model.converters = {shown(config.model.converters)}", reason, either_one
    if config.model.linear_attention == "fla":
        return 'model.linear_attention = "fla"', "its kernels are chosen by timing", 'Use "auto".'
    scale = min(param.eps_scale for param in description.params.values())
    if config.optimizer.eps * scale < LEAST_EPS:
        reason = "the update would magnify the rounding of the gradients to their grid"
        if scale == 1:
            return f"optimizer.eps = {config.optimizer.eps}", reason, f"Use {LEAST_EPS} or more."
        setting = f"optimizer.eps = {config.optimizer.eps}, which this model divides by up to {1 / scale:.4g}"
        return setting, reason, f"Use {1.05 * LEAST_EPS / scale:.2g} or more."
    if config.optimizer.early_step_in_backward:
        reason = "a gradient that is not finite would hold back only its own shard, which follows the layout"
        return "optimizer.early_step_in_backward", reason, either_one
    if config.parallelism.enable_async_tensor_parallel and config.parallelism.tensor_parallel_degree > 1:
        return "parallelism.enable_async_tensor_parallel", "its sums over the ranks have no fixed order", either_one
    if config.compile.enable_compiled_autograd and config.compile.enable is not False:
        return "compile.enable_compiled_autograd", "its graphs follow the layout", either_one
    if config.debug.deterministic_warn_only:
        return "debug.deterministic_warn_only", "it allows kernels that do not repeat their bits", either_one
    return None


def _plugin_obstacle(config: Config, description: ModelDescription) -> tuple[str, str, str] | None:
    model, turn_off = f"model.name = {shown(config.model.name)}", "Set training.bitwise = false."
    if description.spec is None:
        return f"the hand-written module of {model}", _PLUGIN, turn_off
    for layer in description.spec.layers:
        if type(layer.attention) not in (AttentionSpec, LatentAttentionSpec, GatedDeltaSpec):
            return f"the {layer.attention.name} of {model}", _PLUGIN, turn_off
    for term in description.shape.loss_terms():
        return f"the loss term {shown(term.name)} of {model}", _PLUGIN, turn_off
    if config.model.attention.lower() in PLUGGED_IN:
        return f"model.attention = {shown(config.model.attention)}", _PLUGIN, 'Use "auto".'
    if rule_name(config.optimizer.name) not in BUILT_IN:
        return f"optimizer.name = {shown(config.optimizer.name)}", _PLUGIN, 'Use "AdamW" or "Muon".'
    return None
