"""Makes random conversations for `verify`, which go through the same packing and masks as a job's own."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from torchtitan.config.keys import fewest_ranks, replace
from torchtitan.config.schema import Config
from torchtitan.data.files.listing import MANIFEST, MASK_FILE, STARTS_FILE, TOKEN_FILE
from torchtitan.data.opening import holds_conversations
from torchtitan.data.spec import training_sources
from torchtitan.data.tokens.manifest import FORMAT_VERSION, STARTS_TYPE, TokenManifest
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.verify.trial import STEPS, VerifyTrial


def trains_on_conversations(config: Config) -> bool:
    """Decides from the keys and from the local files that can be read, since `verify` needs no data."""
    for spec in training_sources(config):
        with contextlib.suppress(InputError):
            if spec.path and not spec.dataset and not spec.is_remote and holds_conversations(spec, config.data):
                return True
    return config.data.chat_template is not None


@contextlib.contextmanager
def on_conversations(trial: VerifyTrial) -> Iterator[VerifyTrial]:
    with tempfile.TemporaryDirectory(prefix="torchtitan-verify-") as folder:
        _write(Path(folder), trial.reference)
        keys = {"training.dataset": None, "training.dataset_path": folder, "data.max_lost_fraction": 1.0}
        yield dataclasses.replace(trial, layout=replace(trial.layout, keys), reference=replace(trial.reference, keys))


def _write(folder: Path, config: Config) -> None:
    recipe, chance = (
        check_recipe(config, fewest_ranks(config), read_checkpoint=False),
        np.random.default_rng(config.debug.seed),
    )
    window, masks, size = config.training.seq_len + 1, list[np.ndarray](), 0
    while size < STEPS * recipe.batch.global_size * window:
        turns = chance.integers(1, max(3, window // 12), 2 * chance.integers(1, 4))
        masks.append(np.repeat(np.arange(len(turns)) % 2 == 0, turns))
        size += len(masks[-1])
    ids = ((recipe.shared_vocab_size + 1) ** chance.random(size)).clip(max=recipe.shared_vocab_size) - 1
    ids.astype("<u4").tofile(folder / TOKEN_FILE)
    np.concatenate(masks).tofile(folder / MASK_FILE)
    np.cumsum([0, *map(len, masks[:-1])]).astype(STARTS_TYPE).tofile(folder / STARTS_FILE)
    manifest = TokenManifest(
        format_version=FORMAT_VERSION,
        dtype="<u4",
        tokenizer=load_tokenizer().fingerprint,
        inputs="random",
        conversations=True,
        tokens=size,
        documents=len(masks),
        resume_at=None,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json())
