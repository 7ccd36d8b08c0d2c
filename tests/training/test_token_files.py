"""Token files in a whole job: their tokenizer, their dtype, and a change while the job runs."""

import contextlib
import functools
import json
import shutil
from unittest import mock

import numpy as np
import pytest

from tests.data.corpora import as_version_1, documents, on_text, open_tokens, save_jsonl, sources, tokenizer
from tests.helpers import ROOT, assert_refused, curve, tiny, torchtitan
from tests.jobs import attempt, finish, logged, refusal, saved
from tests.tokenizer.kinds import save_hf
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.data.opening import warn_of_unused_dtypes
from torchtitan.data.spec import training_sources
from torchtitan.data.tokens.preparation import prepare
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.step import TrainStep

WARNING = "was made by another tokenizer than this run's"
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture
def tokens(tmp_path):
    """Made by the tokenizer in `tmp_path`."""
    text = save_jsonl(tmp_path / "a.jsonl", documents(3000))
    prepare([str(text)], "text", load_tokenizer(save_hf(tmp_path, ENDS)), tmp_path / "tokens")
    return tmp_path / "tokens"


def variant(folder, name, change=lambda rules: None):
    (folder / name).mkdir()
    change(rules := json.loads((folder / "tokenizer.json").read_text()))
    (folder / name / "tokenizer.json").write_text(json.dumps(rules, indent=1))
    (folder / name / "tokenizer_config.json").write_text(json.dumps(ENDS | {"model_max_length": 99}))
    return folder / name


def reverse_ids(rules):
    vocabulary = rules["model"]["vocab"]
    ordinary = [token for token in vocabulary if token not in ENDS.values()]
    vocabulary.update(zip(ordinary, [vocabulary[token] for token in reversed(ordinary)], strict=True))


@pytest.mark.parametrize("version", [1, 2])
def test_only_another_tokenizer_is_refused(tokens, tmp_path, version):
    def check(path, lenient=False, **changes):
        config = tiny(model__tokenizer_path=path, **changes)
        with mock.patch("torchtitan.data.tokens.tokenizer_check.logger.warning") as warn:
            check_tokenizer([None, open_tokens(tokens)], load_tokenizer(path), config, lenient)
        return any(WARNING in call.args[0] for call in warn.mock_calls)

    if version == 1:
        as_version_1(tokens)
    assert not check(tmp_path)
    assert not check(variant(tmp_path, "same"))
    for other in (variant(tmp_path, "reversed", reverse_ids), ROOT / "tests/stored/v2/bytes.model"):
        with pytest.raises(InputError, match=r"tokens was made by another tokenizer .*accept_changes"):
            check(other)
    assert check(other, checkpoint__accept_changes="tokenizer")
    assert check(other, lenient=True)
    with pytest.raises(InputError, match="the packaged one"):
        check(None)


def test_a_dtype_with_no_effect_is_noted(tmp_path):
    np.arange(99, dtype="<u2").tofile(tmp_path / "plain.bin")
    np.save(tmp_path / "a.npy", np.arange(99))

    def noted(*entries):
        config = tiny(data__sources=sources(*entries), data__token_dtype="uint16")
        corpora = [open_tokens(entry["path"], token_dtype="uint16") for entry in entries]
        with mock.patch("torchtitan.data.tokens.tokenizer_check.logger.warning") as warn:
            warn_of_unused_dtypes(training_sources(config), corpora, config)
        return [call.args[0].split(": ")[1] for call in warn.mock_calls]

    plain, headed, own = {"path": tmp_path / "plain.bin"}, {"path": tmp_path / "a.npy"}, {"token_dtype": "uint16"}
    assert noted(plain, headed) == []
    assert noted(headed) == noted(plain | own) == ["data.token_dtype"]
    assert noted(plain, headed | own) == ["data.sources[1].token_dtype"]


@pytest.mark.slow
def test_the_tokenizer_through_a_runs_life(tokens, tmp_path):
    other, job = variant(tmp_path, "reversed", reverse_ids), on_text(data=tokens, steps=1, layers=1)
    assert "accept_changes" in refusal(tmp_path / "no", **job, model__tokenizer_path=other, shard=2, local=6)
    held_out = {"data": tmp_path / "a.jsonl", "validation__enable": True, "validation__dataset_path": tokens}
    assert "tokens was made by" in refusal(tmp_path / "no", **job | held_out, model__tokenizer_path=other)

    log = finish(tmp_path / "run", **job, model__tokenizer_path=tmp_path, data__token_dtype="uint16")
    assert WARNING not in log and "data.token_dtype: no effect" in log
    step, export = tmp_path / "run/checkpoint/step-1", tmp_path / "export"
    assert run(["checkpoint", "export", str(step), str(export)]) == 0

    scoring = ["eval", "--checkpoint", step, "--validation.steps=1", "--json", "--data"]
    assert_refused(torchtitan(*scoring, tokens, "--model.tokenizer_path", other), "another tokenizer")
    shutil.copy(tokens / "tokens.bin", tmp_path / "val.bin")
    ours = torchtitan(*scoring, tokens, "--model.tokenizer_path", export)
    plain = torchtitan(*scoring, tmp_path / "val.bin", "--data.token_dtype=uint16")
    assert json.loads(ours.stdout)["loss"] == json.loads(plain.stdout)["loss"]
    assert "no effect" not in plain.stderr and WARNING not in ours.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("version", "status"), [("v1", 0), ("v2", 2)])
def test_a_checkpoint_of_version_1_only_warns(tmp_path, monkeypatch, version, status):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / version, tmp_path / "copy"))
    manifest = tmp_path / "copy/tokens/tokens.manifest"
    other = {"format_version": 2, "tokenizer": tokenizer().fingerprint, "vocabulary": "another"}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | other))
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file", "run/config.toml"]))
    assert (ran.status, WARNING in ran.log) == (status, not status)


@contextlib.contextmanager
def saved_again_after_step_2(path, world):
    step = TrainStep.__call__

    def changing(self, batch):
        result = step(self, batch)
        if self.done == 2 and world.rank == 0:
            np.save(path.with_name("new.npy"), np.load(path).astype(np.int32))
            path.with_name("new.npy").replace(path)
        return result

    with mock.patch.object(TrainStep, "__call__", changing):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train.npy", "held_out.npy"])
def test_a_replaced_file_stops_the_job_after_a_save(tmp_path, name):
    for seed, each in enumerate(["train.npy", "held_out.npy"]):
        np.save(tmp_path / each, np.random.default_rng(seed).integers(101, size=4000, dtype=np.uint16))
    job = {"dataset": None, "data": tmp_path / "train.npy", "shard": 2, "local": 6, "layers": 1}
    job |= {"validation__enable": True, "validation__dataset_path": tmp_path / "held_out.npy", "validation__freq": 3}
    job |= {"checkpoint__interval": 100, "steps": 4, "validation__steps": 1}
    ran = attempt(tmp_path / "run", functools.partial(saved_again_after_step_2, tmp_path / name), **job)
    assert ran.status == 2 and f"{name} was replaced" in ran.error
    assert saved(tmp_path / "run") in (["step-2"], ["step-3"])  # the next step may have been read already
    if name == "train.npy":  # it holds the same ids in another dtype
        finish(tmp_path / "run", **job)
        finish(tmp_path / "undisturbed", **job)
        assert curve(tmp_path / "run") == curve(tmp_path / "undisturbed")
