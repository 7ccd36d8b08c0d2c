"""The samples that a job trains on at one step, found with no model and no other rank."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchtitan.checkpoint.select import store_of
from torchtitan.config.keys import KEYS, flatten, replace
from torchtitan.config.loading import load_config
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.loader import open_mixture, saved_listings
from torchtitan.data.migrate import cut_conversations_anywhere, has_lanes, orders_each_length
from torchtitan.data.migrate_skips import LegacySchedule
from torchtitan.data.mixture import MixtureDataset, StepData
from torchtitan.data.remote.discovery import listings_of
from torchtitan.data.saved_position import SavedData
from torchtitan.data.schedule import StepSamples, consecutive_runs
from torchtitan.data.source import DocumentSteps
from torchtitan.data.spec import training_sources
from torchtitan.data.stream.loader import alone
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError, RunError
from torchtitan.log import logger
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.recipe.resolve import check_recipe, without_absent_tokenizer
from torchtitan.storage.errors import reported_as
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import load_tokenizer

if TYPE_CHECKING:
    from torchtitan.training.start import StartingPoint

# What decides a step's samples, and may change on a resume.
_ORDER_KEYS = (
    *("training.global_batch_size", "training.local_batch_size", "training.seq_len", "phases", "debug.seed"),
    *("data.sources", "data.shuffle", "data.shuffle_buffer", "data.stream_readers"),
    *("data.fim_rate", "data.fim_suffix_first", "data.fim_span", "data.fim_markers"),
)


@dataclass(frozen=True)
class ShownSample:
    source: str
    token_ids: list[int]  # with the last one's label
    text: str
    documents: list[Origin]
    counted: list[bool] | None = None  # with a loss mask: whether the loss counts each token
    parts: list[tuple[str, bool]] | None = None  # their text again, in parts that count or do not
    padding: int = 0  # the last of `token_ids`, which have no text


@dataclass(frozen=True)
class ShownStep:
    samples: list[ShownSample]
    skip: list[int]  # what `data.skip_steps` calls those samples. Empty if a run that skips nothing lacks some
    spread: list[DocumentSteps]  # of the documents in one sample, if that was asked for
    special_names: dict[int, str]  # by their ids


def preview_step(config: Config, ranks: int, step: int, sample: int | None = None) -> ShownStep:
    """Reads a step from the nearest checkpoint before it, which knows of changes that the file no longer shows."""
    import_plugins(config.job.plugins)
    config, start, later = _with_checkpoints(config, step)
    ahead = later.checkpoint.state.progress if later else None
    config = _with_drawn_settings(without_absent_tokenizer(config))
    tokenizer = load_tokenizer(config.model.tokenizer_path)
    recipe = check_recipe(config, ranks, tokenizer.vocab_size)
    own = later or start
    resumed = own.checkpoint.state if own and own.checkpoint.state.progress and _continues(config, own) else None
    tokenizer = for_job(tokenizer, config, recipe.shape, resumed.tokenizer if resumed else None)
    if step > (last := recipe.config.training.steps):
        logger.warning(f"note: the job ends with step {last:,}. This is what it would train on if it went on.")
    if sample is not None and sample >= (size := recipe.timeline.at(step).global_batch_size):
        raise InputError(f"Step {step:,} has {size:,} samples. Give --sample one of those, from 1.")
    done, saved = _saved_before(step, config, start)
    listings = listings_of(training_sources(recipe.config), saved_listings(recipe.config, saved))
    is_legacy = bool(ahead and ahead.data and orders_each_length(ahead.data))
    saved = saved._replace(takes_late_files=False) if saved and is_legacy else saved
    mixture = open_mixture(recipe.config, tokenizer, recipe.shared_vocab_size, recipe.timeline, listings, saved)
    if is_legacy:
        mixture.schedule = LegacySchedule.replacing(mixture.schedule, mixture.sources)
    if done or saved or is_legacy:
        mixture.restore(saved.state if saved else None, done, saved.fingerprint if saved else None)
    if later:
        _check_arrival(mixture, recipe.config, later, step)

    mixture.start(alone(), traced=True)
    mixture.skip_to(step - 1)
    data = mixture.read(range(recipe.timeline.at(step).global_batch_size))
    if ahead and ahead.data and cut_conversations_anywhere(ahead.data, mixture.sources, data.samples.after):
        raise InputError(
            f"Step {step:,} was trained by a release that cut long conversations otherwise, so this one cannot repeat "
            "its samples. Ask the release that trained it, or ask for a step after its last checkpoint."
        )
    slots, spread = range(len(data.samples.sources)), []
    if sample is not None:
        source, slots = mixture.sources[data.samples.sources[sample]], slots[sample : sample + 1]
        spread = source.steps_of_documents(int(data.samples.indices[sample]), mixture.schedule, data.samples.after)
    return ShownStep(
        samples=[_shown_sample(mixture, data, slot, tokenizer) for slot in slots],
        skip=_unskipped_steps(mixture, data.samples),
        spread=spread,
        special_names={token: name for name, token in tokenizer.special_ids.items()},
    )


def _shown_sample(mixture: MixtureDataset, data: StepData, slot: int, tokenizer: Tokenizer) -> ShownSample:
    source, ids = mixture.sources[data.samples.sources[slot]], data.batch.tokens[slot].tolist()
    origins = data.streamed.origins.get(slot) or source.origins(int(data.samples.indices[slot]), data.samples.after)
    if not source.is_masked:
        return ShownSample(source.name, ids, _text(ids, tokenizer), origins)
    counted = (~data.batch.masked[slot]).tolist()
    padding = data.batch.padding(slot) if source.holds_conversations else 0
    parts = _parts(ids[: len(ids) - padding], counted, tokenizer)
    text = "".join(text for text, _ in parts)
    return ShownSample(source.name, ids, text, origins, counted=counted, parts=parts, padding=padding)


def _text(ids: list[int], tokenizer: Tokenizer) -> str:
    return tokenizer.decode([token for token in ids if token < tokenizer.vocab_size])


def _parts(ids: list[int], counted: list[bool], tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Splits the text where `counted` changes. Each part follows the last, as some tokenizers drop a first space."""
    parts, before = [], list[int]()
    for counts, group in itertools.groupby(zip(ids, counted, strict=False), key=lambda pair: pair[1]):
        own = [token for token, _ in group]
        parts.append((_text(before + own, tokenizer)[len(_text(before, tokenizer)) :], counts))
        before = own
    return parts


def _with_checkpoints(config: Config, step: int) -> tuple[Config, "StartingPoint | None", "StartingPoint | None"]:
    """Returns the configuration as the checkpoints before and after `step` complete it, and those checkpoints."""
    store = store_of(config)
    with reported_as(RunError, f"Cannot read checkpoint.folder, {store.folder}"):
        saved = [number for number, owner in store.owners().items() if owner == "ours" and config.checkpoint.enable]
    if not (saved or config.checkpoint.initial_load_path):
        return config, None, None

    from torchtitan.training.preview_start import as_loaded, nearest_starts  # which imports torch

    start, later = nearest_starts(config, step, saved)
    if later and (ahead := later.checkpoint.state.progress) and ahead.data and has_lanes(ahead.data):
        raise InputError(
            f"Step {step:,} read a stream in the order of version 1, which this release cannot repeat. Ask the release "
            "that trained it, or ask for a step after its last checkpoint."
        )
    config = _with_saved_settings(config, later, step) if later else config
    return as_loaded(config, start) if start else config, start, later


def _saved_before(step: int, config: Config, start: "StartingPoint | None") -> tuple[int, SavedData | None]:
    """Returns the steps that are done, and the position in the data, with which the job comes to `step`."""
    if not (start and (progress := start.checkpoint.state.progress) and _continues(config, start)):
        return 0, None
    excluded = config.checkpoint.exclude_from_loading if start.step is None else ()
    done = 0 if "train_state" in excluded else progress.step
    if done >= step:
        if start.step is None:
            raise InputError(f"This job goes on from step {done:,} of {start.checkpoint.name}. Ask that run's file.")
        return 0, None
    if not progress.data or "dataloader" in excluded:
        return done, None
    return done, SavedData(progress.data, progress.dataset or "", start.checkpoint.state.tokenizer)


def _continues(config: Config, start: "StartingPoint") -> bool:
    return start.step is not None or not config.checkpoint.initial_load_model_only


def _with_saved_settings(config: Config, later: "StartingPoint", step: int) -> Config:
    """Returns the configuration with the settings that trained that step, which the next checkpoint records."""
    now, settings = flatten(config), later.checkpoint.state.settings
    then = {name: settings[name] for name in _ORDER_KEYS if name in settings}
    if len(now["data.sources"]) == len(then.get("data.sources", ())):  # their files may have moved
        pairs = zip(now["data.sources"], then.get("data.sources", ()), strict=True)
        then["data.sources"] = [dict.fromkeys(new) | old | {"path": new["path"]} for new, old in pairs]
    changed = {name: value for name, value in then.items() if value != now[name]}
    if named := [name for name in changed if now[name] != KEYS[name].default]:
        logger.warning(
            f"note: the file has since changed {', '.join(named)}. This is step {step:,} as the run had it, by the "
            f"settings in {later.checkpoint.name}."
        )
    return replace(config, changed)


def _check_arrival(mixture: MixtureDataset, config: Config, later: "StartingPoint", step: int) -> None:
    """Refuses unless going on from here leads to the position that the next checkpoint holds."""
    state, progress = later.checkpoint.state, later.checkpoint.state.progress
    if not (progress and progress.data) or state.settings.get("data.skip_steps", []) != config.data.skip_steps:
        return  # a file with other skips asks what a rewound run would train on
    if progress.dataset != mixture.fingerprint:
        raise InputError(f"Step {step:,} was trained on other data than the file names now. Ask with that run's file.")
    match, expected = mixture.match(progress.data), mixture.schedule.after(mixture.position, progress.step)
    saved_epochs = [(entry or {}).get("epoch") for entry in match.entries]
    expected_epochs = [source.state(expected).get("epoch") for source in mixture.sources]
    if expected.next_sample != match.position(progress.step).next_sample or saved_epochs != expected_epochs:
        raise InputError(
            f"The run changed its batch size, length or mixture between steps {mixture.position.step:,} and "
            f"{progress.step:,}, and the checkpoint of that change is gone, so the samples of step {step:,} cannot be "
            f"told. Steps after {progress.step:,} can."
        )


def _with_drawn_settings(config: Config) -> Config:
    """Fills in the seed, date and global batch that the run in the dump folder chose, where the file has none."""
    dump = DumpFolder(config.job.dump_folder)
    if dump.saved_config() is not None:
        ran = load_config([f"--job.config_file={dump.path / 'config.toml'}"])
        if config.debug.seed is None:
            config = replace(config, {"debug.seed": ran.debug.seed})
        if config.data.chat_date is None:
            config = replace(config, {"data.chat_date": ran.data.chat_date})
        if config.training.global_batch_size == -1:
            config = replace(config, {"training.global_batch_size": ran.training.global_batch_size})
    if config.debug.seed is not None:
        return config
    if config.data.shuffle or any(spec.name == "synthetic" or spec.fim for spec in training_sources(config)):
        raise InputError(
            f"The order of samples follows debug.seed, which is unset, and {dump.path} holds no run that drew one. "
            "Set debug.seed, or give the run's job.dump_folder."
        )
    return replace(config, {"debug.seed": 0})


def _unskipped_steps(mixture: MixtureDataset, samples: StepSamples) -> list[int]:
    steps: set[int] = set()
    for source in set(samples.sources.tolist()):
        for run in consecutive_runs(samples.indices[samples.sources == source]):
            first, last = (
                mixture.schedule.unskipped_step(source, run[end], samples.after.sample_len) for end in (0, -1)
            )
            if first is None or last is None:
                return []
            steps.update(range(first, last + 1))
    return sorted(steps)
