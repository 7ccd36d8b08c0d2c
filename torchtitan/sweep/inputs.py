"""Opens what a trial reads, so that a fault is found before any trial starts, and a later change is noticed."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.files.selection import local_files
from torchtitan.data.files.stamp import readable_stat
from torchtitan.data.opening import as_plain_files, is_streamed, open_spec
from torchtitan.data.probe import probe_source
from torchtitan.data.spec import SourceSpec, training_sources, validation_sources
from torchtitan.data.tokens.cache import cache_folder, content_identity
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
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

T = TypeVar("T")
_HASHED_BYTES = 2**30  # larger inputs that no job reads in full are known by their files' sizes and times


class Opened(NamedTuple):
    recipe: Recipe
    identity: str  # a digest of the data, the tokenizer, the plugins, and any initial weights or teacher


class Inputs:
    """Opens each input once, however many trials read it."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def _once(self, key: object, compute: Callable[[], T]) -> T:
        if (name := repr(key)) not in self._known:
            self._known[name] = compute()
        return self._known[name]

    def open(self, config: Config, ranks: int) -> Opened:
        import_plugins(config.job.plugins)
        config, inherited = self._with_initial_weights(without_absent_tokenizer(config))
        path = config.model.tokenizer_path
        plain = self._once(("tokenizer", path), lambda: load_tokenizer(path))
        recipe = runnable_recipe(config, ranks, plain.vocab_size, read_checkpoint=False)
        check_something_trains(recipe.description)
        if config.optimizer.groups:
            check_groups(config.optimizer.groups, recipe.description.unique_params)
        specs = [*training_sources(config), *validation_sources(config).values()]
        key = specs, config.data, path, recipe.shared_vocab_size, recipe.shape.rope_scaling, inherited
        data = self._once(key, lambda: _open_data(specs, recipe, plain, inherited))
        models = [config.checkpoint.initial_load_path, config.distillation.teacher]
        others = [*filter(None, models), *map(_plugin_file, config.job.plugins)]
        identities = [self._once(("path", each), lambda each=each: _path_identity(each, config)) for each in others]  # type: ignore[misc]
        return Opened(recipe, digest_of(data, *identities))

    def _with_initial_weights(self, config: Config) -> tuple[Config, Inheritance]:
        """Fills in the sizes and the tokenizer that the job will take from `checkpoint.initial_load_path`."""
        if not config.checkpoint.initial_load_path:
            return config, Inheritance()
        world, fresh = single_process_world(), replace(config, {"checkpoint.enable": False})
        start = self._once(("start", fresh.checkpoint, fresh.lora), lambda: inspect_start(fresh, world))
        assert start
        plan = plan_load(config, start, world)
        return plan.config, dataclasses.replace(plan.inherited, data=None, settings=None)


def _open_data(specs: Sequence[SourceSpec], recipe: Recipe, tokenizer: Tokenizer, inherited: Inheritance) -> str:
    """Checks the sources without tokenising them, and returns a digest of them and of the tokenizer."""
    config, vocab_size = recipe.config, recipe.shared_vocab_size
    tokenizer = for_job(tokenizer, config, recipe.shape, inherited.tokenizer_files)
    parts: list[object] = [sorted(tokenizer.files.items())]
    for spec in specs:
        if spec.name == "synthetic":
            continue
        if spec.split and spec.split.held_out:  # it is a side of a training source, which is listed too
            continue
        corpus = probe_source(spec, config.data, tokenizer, vocab_size).corpus
        check_tokenizer([corpus], tokenizer, config, inherited.allows_other_tokens, inherited.chose_tokenizer)
        text = None if corpus else open_spec(spec, config.data, tokenizer, vocab_size, streaming=True)
        parts.append(corpus.fingerprint if corpus else getattr(text, "identity"))  # noqa: B009
        plain = as_plain_files(spec)
        if plain.path and not plain.is_remote and plain.name is None:  # those identities only sample the files
            files = local_files(plain, HubName.parse(spec.dataset or ""), config.data, quiet=True)
            parts.append(_files_identity(files, config, is_read_whole=not (corpus or is_streamed(spec, config.data))))
        elif plain.path:
            parts.append(_path_identity(plain.path, config))
    return digest_of(*parts)


def _plugin_file(name: str) -> str:
    spec = None if name.endswith(".py") else importlib.util.find_spec(name)
    return spec.origin if spec and spec.origin else name


def _path_identity(location: str, config: Config) -> str:
    """Returns a digest of a local file or folder. A remote one is known by the setting that names it."""
    if is_url(location) or not (path := user_path(location)).exists():
        return ""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return _files_identity([file for file in files if file.is_file() and file.name not in FILES], config)


def _files_identity(files: Sequence[Path], config: Config, is_read_whole: bool = False) -> str:
    stats = [*map(readable_stat, files)]
    if is_read_whole or sum(stat.st_size for stat in stats) <= _HASHED_BYTES:
        return content_identity(files, "", cache_folder(config.data.cache_dir))
    return digest_of([(stat.st_size, stat.st_mtime_ns) for stat in stats])
