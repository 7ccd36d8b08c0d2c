"""What checkpoints and the planner know of each update rule. No torch here, so that a configuration is checked fast."""

from collections.abc import Callable
from dataclasses import dataclass

from torchtitan.config.schema import OptimizerConfig
from torchtitan.errors import InputError, either, shown
from torchtitan.models.description import ModelDescription
from torchtitan.models.specs.params import ParamSpec

Flops = Callable[[int, int, OptimizerConfig], float]  # gives one matrix's FLOPs from its rows and columns


@dataclass(frozen=True)
class RuleSpec:
    slots: tuple[str, ...] = ()  # float32 state of the weight's shape, sharded as it is, and zero at first
    counters: tuple[str, ...] = ()  # state that is one number
    # Set if it needs whole matrices. It then takes only those inside the blocks, and AdamW takes the rest.
    matrix_flops: Flops | None = None

    @property
    def whole_matrices(self) -> bool:
        return self.matrix_flops is not None


def _newton_schulz_flops(rows: int, columns: int, settings: OptimizerConfig) -> float:
    short, long = sorted((rows, columns))
    return settings.muon.ns_steps * 2 * short**2 * (2 * long + short)


ADAM = RuleSpec(("exp_avg", "exp_avg_sq"), ("step",))
SPECS = {"AdamW": ADAM, "Adam": ADAM, "Muon": RuleSpec(("momentum_buffer",), matrix_flops=_newton_schulz_flops)}
BUILT_IN = tuple(SPECS)


def rule_name(name: str) -> str | None:
    """Returns the name under which a rule was registered, whatever the case of `name`."""
    return next((known for known in SPECS if known.lower() == name.lower()), None)


def spec_of(settings: OptimizerConfig) -> RuleSpec:
    if (name := rule_name(settings.name)) is None:
        raise InputError(
            f"optimizer.name = {shown(settings.name)} is unknown. Use {either(SPECS)}, or name a plugin that adds it "
            "in job.plugins."
        )
    return SPECS[name]


def spec_for(param: ParamSpec, settings: OptimizerConfig) -> RuleSpec:
    """Returns the spec of the rule that updates that parameter. It is empty for a parameter that does not train."""
    if not param.trainable:
        return RuleSpec()
    spec = spec_of(settings)
    return ADAM if spec.whole_matrices and not param.is_matrix else spec


def state_values(settings: OptimizerConfig, description: ModelDescription) -> int:
    """Counts the float32 values in the whole model's optimizer state."""
    params = description.unique_params.values()
    return sum(len(spec_for(param, settings).slots) * param.numel for param in params)


def share_state(first: str, second: str) -> bool:
    """Returns whether a run can go on under the other rule. Adam and AdamW differ only in how they decay."""
    names = {first.lower(), second.lower()}
    return len(names) == 1 or names == {"adam", "adamw"}


def check_rule(settings: OptimizerConfig) -> None:
    if spec_of(settings).whole_matrices and settings.early_step_in_backward:
        raise InputError(
            f"optimizer.name = {shown(settings.name)} cannot work with optimizer.early_step_in_backward: the ranks "
            "share out whole matrices once all gradients are complete. Keep one of them."
        )
    muon = settings.muon
    if settings.name == "Muon" and muon.coefficients == "polar_express" and muon.ns_steps != 5:
        raise InputError(
            f'optimizer.muon.ns_steps = {muon.ns_steps} does not suit coefficients = "polar_express", which are fitted '
            "to 5 steps. Leave one of them out."
        )
