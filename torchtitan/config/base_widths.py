"""Reads the widths of CompleteP's base from the file that describes it."""

from collections.abc import Mapping, Sequence

from torchtitan.config.settings import Setting

# The widths that, once set, would be taken to have grown with `dim`, each with its key for the base.
_BASE_KEYS = {
    f"model.{name}": f"model.base_{name.replace('.', '_')}"
    for name in ("n_heads", "ffn_hidden_dim", "moe.hidden_dim", "q_lora_rank", "kv_lora_rank")
}


def kept_widths(merges: Sequence[Mapping[str, Setting]]) -> dict[str, Setting]:
    """Returns a `base_` key for each width that stayed as it was when a stronger layer changed `dim` from `base_dim`.

    `merges` holds the settings after each layer, and last the job's.
    """
    job = merges[-1]
    base_dim = _value(job, "model.base_dim")
    if _value(job, "model.parametrization") != "completep" or base_dim in (None, _value(job, "model.dim")):
        return {}
    base = next((each for each in reversed(merges) if _value(each, "model.dim") == base_dim), {})
    return {
        base_key: Setting(base_key, job[key].value, job[key].written_as, job[key].origin)
        for key, base_key in _BASE_KEYS.items()
        if _value(base, key) and job[key] is base[key] and base_key not in job
    }


def _value(settings: Mapping[str, Setting], key: str) -> object:
    return settings[key].value if key in settings else None
