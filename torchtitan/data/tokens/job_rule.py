"""Decides by which rule a job turns text into tokens."""

import contextlib
from collections.abc import Mapping

from torchtitan.config.schema import Config
from torchtitan.data.files.listing import MANIFEST, TOKEN_FILE
from torchtitan.data.spec import SourceSpec, training_sources
from torchtitan.data.tokens.manifest import TokenManifest, read_manifest
from torchtitan.errors import InputError
from torchtitan.models.shape import ModelShape
from torchtitan.storage.locations import user_path
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.templates import templates_in, with_template
from torchtitan.tokenizer.loading import as_learned, with_special_tokens
from torchtitan.tokenizer.rule import TextRule


def for_job(tokenizer: Tokenizer, config: Config, shape: ModelShape, resumed: Mapping[str, str] | None) -> Tokenizer:
    """Returns the tokenizer with the job's chat template and rule. `resumed` has the files of a run that goes on.

    `data.special_tokens` comes first, then that run's rule, then that of the job's token folders.
    """
    tokenizer = with_template(tokenizer.for_rope(shape.rope_scaling), config.data.chat_template)
    tokenizer = _with_resumed_rule(tokenizer, resumed) if resumed else _with_folder_rule(tokenizer, config)
    return with_special_tokens(tokenizer, config.data.special_tokens, shape.vocab_size)


def _with_resumed_rule(tokenizer: Tokenizer, files: Mapping[str, str]) -> Tokenizer:
    """Applies the run's rule, less the special tokens of a template that is new, with which text could forge a turn."""
    tokenizer = as_learned(tokenizer, files)
    if not tokenizer.spelled or templates_in(tokenizer.files) == templates_in(files):
        return tokenizer
    added = tokenizer.template_tokens - tokenizer.with_files(files).template_tokens
    return tokenizer.spelling(tokenizer.spelled.keys() - added)


def _with_folder_rule(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """Applies the rule of the job's token folders if all sources share one, since prompts must follow it too."""
    first, *others = map(_manifest_of, training_sources(config))
    if first is None or any(other is None or other.rule != first.rule for other in others):
        return tokenizer
    ids = set(first.special_tokens.values())  # Llama 3.1 has other names for them than `tokenize` gives
    names = tuple(name for name, token in tokenizer.spelled.items() if token in ids)
    return tokenizer.with_rule(TextRule(names, first.single_separator))


def _manifest_of(spec: SourceSpec) -> TokenManifest | None:
    """Returns the manifest of the token folder that a source names, or of its first part."""
    if not spec.path or spec.is_remote:
        return None
    path = user_path(spec.path)
    folder = path.parent if path.name == TOKEN_FILE else path
    with contextlib.suppress(InputError, OSError):  # opening the source names the fault
        for manifest in (folder / MANIFEST, *folder.glob(f"part-00000-of-*/{MANIFEST}")):
            if manifest.is_file():
                return read_manifest(manifest.parent)
    return None
