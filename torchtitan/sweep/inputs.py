"""Opens what a trial reads, so that a fault is found before any trial starts, and a later change is noticed."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchtitan.checkpoint.open import skipping_checksums
from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.files.selection import local_files
from torchtitan.data.files.stamp import Stamp, readable_stat
from torchtitan.data.opening import as_plain_files, is_streamed, open_spec
from torchtitan.data.probe import estimated_tokens, probe_source
from torchtitan.data.spec import SourceSpec, training_sources, validation_sources
from torchtitan.data.tokens.cache import cache_folder, content_identity
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.prompts import open_prompts
from torchtitan.evaluation.tasks.live_scores import read_tasks
from torchtitan.observe.record import FILES
from torchtitan.optim.groups import check_groups
from torchtitan.recipe.freezing import check_something_trains
from torchtitan.recipe.resolve import Recipe, runnable_recipe, without_absent_tokenizer
from torchtitan.runtime.world import single_process_world
from torchtitan.storage.files import digest_of
from torchtitan.storage.locations import HubName, is_url, user_path
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.job import Inheritance
from torchtitan.training.resume import plan_load
from torchtitan.training.start import inspect_start
from torchtitan.training.teacher_loading import open_teacher

T = TypeVar("T")
_HASHED_BYTES = 2**30  # larger inputs that no job reads in full are known by their files' sizes and times
_COUNTED_BYTES = 2**18  # the tokens of so little text are counted, since it may not fill a sequence


class OpenedTrial(NamedTuple):
    recipe: Recipe
    identity: str  # a digest of the data, the tokenizer, the plugins, and any initial weights or teacher


class _OpenedSource(NamedTuple):
    identity: str
    tokens: int | None = None  # of plain text that is cut into sequences, if that is cheap to tell
    is_local_corpus: bool = False  # whether the job indexes local files, so that an equal identity means equal tokens


class Inputs:
    """Opens each input once, however many trials read it."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}
        self._stamps: dict[Path, Stamp | None] = {}  # of the local files that it has read, and their folders

    def refresh(self) -> None:
        """Forgets all that it has opened, if any local file may have changed since."""
        if any(_stamp_of(path) != stamp for path, stamp in self._stamps.items()):
            self._known, self._stamps = {}, {}

    def open(self, config: Config, ranks: int) -> OpenedTrial:
        import_plugins(config.job.plugins)
        config, inherited = self._with_initial_weights(without_absent_tokenizer(config))
        path = config.model.tokenizer_path
        plain = self._once(("tokenizer", path), lambda: self._load_tokenizer(path))
        recipe = runnable_recipe(config, ranks, plain.vocab_size, read_checkpoint=False)
        check_something_trains(recipe.description)
        if config.optimizer.groups:
            check_groups(config.optimizer.groups, recipe.description.unique_params)
        specs = [*training_sources(config), *validation_sources(config).values()]
        of_model = path, recipe.shared_vocab_size, recipe.shape.rope_scaling, config.checkpoint.initial_load_path
        key = specs, config.data, config.validation, config.distillation.teacher, *of_model
        rule, sources = self._once(key, lambda: self._open_with_tokenizer(specs, recipe, plain, inherited))
        _check_sources(specs, sources, recipe)
        models = [config.checkpoint.initial_load_path, config.distillation.teacher]
        others = [
            self._once(("path", each), functools.partial(self._path_identity, each, config))
            for each in [*filter(None, models), *map(_plugin_file, config.job.plugins)]
        ]
        return OpenedTrial(recipe, digest_of(rule, [source.identity for source in sources], others))

    def _once(self, key: object, compute: Callable[[], T]) -> T:
        if (name := repr(key)) not in self._known:
            self._known[name] = compute()
        return self._known[name]

    def _watch(self, files: Sequence[Path]) -> None:
        for path in {*files, *(file.parent for file in files)} - self._stamps.keys():
            self._stamps[path] = _stamp_of(path)

    def _load_tokenizer(self, location: str | None) -> Tokenizer:
        if location:
            folder = path if (path := user_path(location)).is_dir() else path.parent
            self._watch([path, *folder.glob("*.json"), *folder.glob("*.model"), *folder.glob("*.jinja")])
        return load_tokenizer(location)

    def _with_initial_weights(self, config: Config) -> tuple[Config, Inheritance]:
        """Fills in the sizes and the tokenizer that the job will take from `checkpoint.initial_load_path`."""
        if not config.checkpoint.initial_load_path:
            return config, Inheritance()
        world, fresh = single_process_world(), replace(config, {"checkpoint.enable": False})
        start = self._once(("start", fresh.checkpoint, fresh.lora), lambda: inspect_start(fresh, world))
        assert start
        plan = plan_load(config, start, world)
        return plan.config, plan.inherited

    def _open_with_tokenizer(
        self, specs: Sequence[SourceSpec], recipe: Recipe, tokenizer: Tokenizer, inherited: Inheritance
    ) -> tuple[str, list[_OpenedSource]]:
        """Checks all that needs the job's tokenizer, and tokenises no corpus. Returns its digest, and the sources."""
        config = recipe.config
        if (template := config.data.chat_template) and os.path.isfile(template):
            self._watch([Path(template)])
        tokenizer = for_job(tokenizer, config, recipe.shape, inherited.tokenizer_files)
        open_prompts(config, tokenizer)
        if config.validation.enable and config.validation.tasks:
            read_tasks(config, tokenizer)
        if recipe.teacher:
            with skipping_checksums():
                open_teacher(recipe, tokenizer, single_process_world())
        sources = [self._open_source(spec, recipe, tokenizer, inherited) for spec in specs]
        return digest_of(sorted(tokenizer.files.items())), sources

    def _open_source(
        self, spec: SourceSpec, recipe: Recipe, tokenizer: Tokenizer, inherited: Inheritance
    ) -> _OpenedSource:
        config, vocab_size = recipe.config, recipe.shared_vocab_size
        if spec.name == "synthetic" or (spec.split and spec.split.held_out):  # the other side stands for this one
            return _OpenedSource("")
        probe = probe_source(spec, config.data, tokenizer, vocab_size)
        check_tokenizer([probe.corpus], tokenizer, config, inherited.allows_other_tokens, inherited.chose_tokenizer)
        opened = probe.corpus or probe.text or open_spec(spec, config.data, tokenizer, vocab_size, streaming=True)
        plain, content = as_plain_files(spec), ""
        if is_local := bool(plain.path) and not plain.is_remote and plain.name is None:
            files = local_files(plain, HubName.parse(spec.dataset or ""), config.data, quiet=True)
            content = self._files_identity(files, config, not (probe.corpus or is_streamed(spec, config.data)))
        elif plain.path:
            content = self._path_identity(plain.path, config)
        # These two identities only sample local files, but they cover loss masks and remote files.
        if isinstance(opened, Corpus):
            return _OpenedSource(
                opened.fingerprint + content, None if opened.holds_conversations else opened.size, is_local
            )
        is_small = probe.text and not (probe.is_stream or probe.chat) and sum(opened.sizes) <= _COUNTED_BYTES
        tokens = estimated_tokens(probe, tokenizer) if is_small else None
        return _OpenedSource(opened.identity + content, tokens, is_local and not probe.is_stream)

    def _path_identity(self, location: str, config: Config) -> str:
        """Returns a digest of a local file or folder. A remote one is known by the setting that names it."""
        if is_url(location) or not (path := user_path(location)).exists():
            return ""
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        return self._files_identity([file for file in files if file.is_file() and file.name not in FILES], config)

    def _files_identity(self, files: Sequence[Path], config: Config, is_read_whole: bool = False) -> str:
        self._watch(files)
        stats = [*map(readable_stat, files)]
        if is_read_whole or sum(stat.st_size for stat in stats) <= _HASHED_BYTES:
            return content_identity(files, "", cache_folder(config.data.cache_dir))
        return digest_of([(stat.st_size, stat.st_mtime_ns) for stat in stats])


def _check_sources(specs: Sequence[SourceSpec], sources: Sequence[_OpenedSource], recipe: Recipe) -> None:
    """Refuses early what a job refuses once it has tokenised them. The training sources come first."""
    phases = recipe.timeline.phases[: len(recipe.reached_phases)]
    count = len(phases[0].weights)
    for at, (spec, source) in enumerate(zip(specs[:count], sources, strict=False)):
        longest = max((phase.seq_len for phase in phases if phase.weights[at]), default=0)
        if source.tokens is not None and source.tokens <= longest:
            raise InputError(
                f"{spec.label} has {source.tokens:,} tokens, but one sample needs {longest + 1:,}. Add text, or lower "
                "training.seq_len."
            )
    trained = {source.identity for source in sources[:count] if source.is_local_corpus}
    for spec, source in zip(specs[count:], sources[count:], strict=True):
        if source.identity in trained:
            raise InputError(
                f"The held-out set {shown(spec.label)} is a copy of data that the job trains on. Name other data in "
                f"{spec.path_key}, or hold out a share of the training data with validation.split."
            )


def _stamp_of(path: Path) -> Stamp | None:
    with contextlib.suppress(OSError):
        return Stamp.of(path.stat())
    return None


def _plugin_file(name: str) -> str:
    spec = None if name.endswith(".py") else importlib.util.find_spec(name)
    return spec.origin if spec and spec.origin else name
