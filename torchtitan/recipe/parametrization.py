"""Checks that a job's other settings suit its parametrization, and says what that scales."""

from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.models.base_sizes import KEYED_WIDTHS
from torchtitan.models.description import ModelDescription
from torchtitan.models.shape import ModelShape, key_of

_SETTING = 'model.parametrization = "completep"'
# bfloat16 rounds a weight near -1 by up to 1/512, which is 6% of this gain.
_LEAST_CENTERED_GAIN = 1 / 32


def check_parametrization(config: Config, description: ModelDescription) -> None:
    if description.shape.parametrization is None:
        return
    if config.optimizer.name not in ("AdamW", "Muon"):
        raise InputError(
            f'{_SETTING} has no rules for optimizer.name = {shown(config.optimizer.name)}. Use "AdamW" or "Muon", '
            'or the "standard" parametrization.'
        )
    if config.lora.rank:
        raise InputError(
            f'{_SETTING} has no rules for the adapters of lora.rank. Use "standard", which takes any weights as they '
            "are."
        )
    for name, param in description.unique_params.items():
        gain = 1 + param.decay_center
        if gain < _LEAST_CENTERED_GAIN and config.training.mixed_precision_param != "float32":
            raise InputError(
                f"{_SETTING} gives {name} a gain of 1/{1 / gain:.0f}, which it stores as 1 + weight and bfloat16 would "
                'round away. Tune on a larger base, or set training.mixed_precision_param = "float32".'
            )


def describe_parametrization(shape: ModelShape) -> str:
    base = shape.parametrization
    assert base
    widths = dict(base.widths)
    here = {name: getattr(shape, name) or shape.ffn_hidden_dim for name in KEYED_WIDTHS if name in widths}
    sizes = [("n_layers", base.n_layers, shape.n_layers), *((name, widths[name], size) for name, size in here.items())]
    if changes := [f"{key_of(name)} {before} to {now}" for name, before, now in sizes if before != now]:
        return f"completep scales initial values, learning rates, weight decay and epsilon for {', '.join(changes)}"
    return "completep, at the base sizes, where it is the standard model"


def parametrization_notes(shape: ModelShape) -> list[str]:
    if not (base := shape.parametrization) or not base.assumed:
        return []
    keys = ", ".join(f"model.base_{name} = {size}" for name, size in base.widths if name in base.assumed)
    return [f"completep assumes {keys}, in proportion to model.dim. Set these keys to what the tuned model had."]
