"""Makes the job of a replay: the run's own settings, fitted to the ranks that there are, under the user's flags."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.state import State
from torchtitan.config.flags import ORIGIN, parse_flags
from torchtitan.config.keys import KEYS, derived_lengths, replace
from torchtitan.config.loading import build_config, overridden, resolve_settings
from torchtitan.config.plugins import import_plugins
from torchtitan.config.public import STRIPPED
from torchtitan.config.schema import Config
from torchtitan.config.settings import Setting, make_setting
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.errors import InputError, shown
from torchtitan.formula.auto import COMPILE, MODE, OPTION
from torchtitan.models.resolve import inherited_keys
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.machine import detect_device
from torchtitan.storage.locations import user_path

# These decide what a job writes and watches, and no step.
_BESIDE_THE_STEPS = (
    *("job.", "checkpoint.", "metrics.", "profiling.", "comm.", "fault_tolerance.", "memory_estimation."),
    *("validation.enable", "activation_checkpoint.visualize"),
)
_OF_THE_COMMAND = ("job.config_file", "job.device", "job.dump_folder", "job.plugins", STRIPPED, "comm.init")
# These say where things are, which may have changed since the run. A checkpoint holds no URL's secret either.
_LOCATIONS = (
    *("job.dump_folder", "job.plugins", "model.tokenizer_path", "training.dataset_path", "validation.dataset_path"),
    *("data.sources", "validation.sources", "data.chat_template", "data.cache_dir", "distillation.teacher"),
    "lora.base_path",
)
_PIPELINE = [name for name in KEYS if name.startswith(("parallelism.pipeline_", "parallelism.module_fqns"))]
_PP, _REPLICATE, _SHARD, CP, TP, _EP = (
    f"parallelism.{name}_degree"
    for name in (
        *("pipeline_parallel", "data_parallel_replicate", "data_parallel_shard"),
        *("context_parallel", "tensor_parallel", "expert_parallel"),
    )
)


@dataclass(frozen=True)
class UserSettings:
    flags: dict[str, Setting]
    locations: dict[str, Any]  # those in `--job.config_file`, which gives nothing else
    idle: list[str]  # the flags that a replay has no use for

    @classmethod
    def of(cls, words: Sequence[str], ranks: int) -> "UserSettings":
        settings = resolve_settings(parse_flags(words), ranks, detect_device)
        build_config(settings)  # it names a wrong value
        given = {key: each for key, each in settings.items() if each.origin == ORIGIN}
        idle = [key for key in given if key.startswith(_BESIDE_THE_STEPS) and not key.startswith(_OF_THE_COMMAND)]
        from_file = settings.keys() - given.keys() if given.pop("job.config_file", None) else set()
        locations = {key: settings[key].value for key in _LOCATIONS if key in from_file}
        return cls({key: each for key, each in given.items() if key not in idle}, locations, idle)

    def value(self, key: str, default: Any = None) -> Any:
        return self.flags[key].value if key in self.flags else self.locations.get(key, default)


def replay_config(
    checkpoint: str, state: State, ran: Mapping[str, Any], user: UserSettings, ranks: int, device: str, run: Path
) -> Config:
    """`ran` are the settings with which the run went on from the checkpoint, and `run` is its dump folder."""
    plugins = user.value("job.plugins")
    if plugins is None and ran.get("job.plugins"):
        raise InputError(
            f"The run had job.plugins = {shown(ran['job.plugins'], 200)}, and a replay imports no code that a "
            "checkpoint names. Give it as --job.plugins."
        )
    import_plugins(plugins or [])
    own = _taken_from_run(ran, state, user, run) | {"job.plugins": plugins or [], "job.device": device}
    own |= {"checkpoint.initial_load_path": checkpoint, "checkpoint.initial_load_model_only": False}
    own["checkpoint.enable"] = False
    if ran.get("job.device", device) not in (device, "auto"):
        own |= {COMPILE: "auto", "model.attention": "auto", "parallelism.enable_async_tensor_parallel": False}
        own["model.linear_attention"] = "auto"

    errors = []
    for layout in _layouts(own, user, ranks):
        values = {key: value for key, value in (own | layout).items() if key not in KEYS or value != KEYS[key].default}
        settings = {each.key: each for each in (make_setting(*item, checkpoint) for item in values.items())}
        config = build_config(overridden(settings, user.flags))
        config = replace(config, {f"model.{k}": size for k, size in inherited_keys(config.model, state.sizes).items()})
        try:
            runnable_recipe(config, ranks, read_checkpoint=False)
        except InputError as error:
            errors.append(error)
        else:
            return config
    raise errors[-1]


def _taken_from_run(ran: Mapping[str, Any], state: State, user: UserSettings, run: Path) -> dict[str, Any]:
    own = {key: value for key, value in ran.items() if key == STRIPPED or not key.startswith(_BESIDE_THE_STEPS)}
    for in_steps in derived_lengths(own.get):
        del own[in_steps]
    for key, now in user.locations.items():
        if not own.get(key):
            continue
        if not key.endswith(".sources"):
            own[key] = now
        elif len(now) == len(own[key]):
            own[key] = [old | {"path": new.get("path")} for old, new in zip(own[key], now, strict=True)]
    if state.tokenizer and not user_path(own.get("model.tokenizer_path") or ".").exists():
        del own["model.tokenizer_path"]  # the checkpoint has a copy

    def is_in_run(cache: str | None) -> bool:
        return bool(cache) and cache_folder(cache).resolve().is_relative_to(run.resolve())

    if "data.cache_dir" in user.flags and is_in_run(cache := user.value("data.cache_dir")):
        raise InputError(f"data.cache_dir = {shown(cache)} lies in the run, which a replay leaves alone. Name another.")
    return own | {"data.cache_dir": None} if is_in_run(own.get("data.cache_dir")) else own


def _layouts(own: Mapping[str, Any], user: UserSettings, ranks: int) -> Iterator[dict[str, Any]]:
    """Yields the changes for each layout to try: none, and then FSDP on all the ranks that the other degrees leave."""

    def degree(key: str, left: int) -> int:
        return user.value(key, math.gcd(own.get(key, 1), left))

    yield {}
    tp = degree(TP, ranks)
    cp = degree(CP, max(1, ranks // tp))
    fitted: dict[str, Any] = {TP: tp, CP: cp, _SHARD: -1, _REPLICATE: 1}
    if own.get(MODE) != "memory_budget":
        fitted |= {MODE: "auto", OPTION: KEYS[OPTION].default}
    plain = {key: KEYS[key].default for key in _PIPELINE}
    if own.get(_PP, 1) > 1 and not own.get("training.bitwise") and user.value(_PP, 1) == 1:
        plain["training.local_batch_size"] = 1  # it counted all of a pipeline's microbatches
    # The run's pipeline can use more ranks than the batch has microbatches.
    for pipeline, pp in ((plain, 1), ({}, own.get(_PP, 1))):
        shards = max(1, ranks // (user.value(_PP, pp) * user.value(_REPLICATE, 1)))
        if pipeline or (pp > 1 and ranks % (pp * tp * cp) == 0):
            yield fitted | pipeline | {_EP: degree(_EP, shards)}
