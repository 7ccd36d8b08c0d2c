"""`torchtitan replay` agrees with a run that it repeats, and says where it does not."""

import contextlib
import io
import json
import logging
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from tests import helpers
from tests.checkpoint.disturbances import contents, flip
from tests.helpers import ROOT, flags, rows, torchtitan
from tests.jobs import finish
from torchtitan.commands import replay as command
from torchtitan.commands.main import run
from torchtitan.launch.ranks import run_ranks
from torchtitan.log import logger
from torchtitan.runtime.shards import local
from torchtitan.training import metrics, rounding, saving
from torchtitan.training.step import TrainStep

JOB = {"batch": 4, "local": 4, "metrics__log_freq": 1, "lr_scheduler__warmup_steps": 2}
BITWISE = JOB | {"training__bitwise": True}
SPARSE = {"experts": 4, "model__moe__top_k": 2, "model__moe__bias_update_rate": 0.01}


class Replayed(NamedTuple):
    status: int
    result: dict
    said: str


def with_log(world, work, *arguments):
    log = io.StringIO()
    logger.handlers, logger.propagate = [logging.StreamHandler(log)], False
    logger.setLevel(logging.INFO)
    return work(world, *arguments), log.getvalue()


@pytest.fixture
def replay(capsys, monkeypatch):
    """Runs the command on forked ranks, even if there is one, so that this process joins no group."""

    def forked(ranks, work, *arguments):
        result, log = run_ranks(ranks, "cpu", with_log, work, *arguments)[0]
        logs.append(f"{log}{result}")
        return result

    def replay(home, save, steps, *words, **changes):
        logs.clear()
        folder = Path(home) / "checkpoint" / f"step-{save}"
        status = run(["replay", f"--checkpoint={folder}", f"--steps={steps}", "--json", *words, *flags({}, **changes)])
        out, err = capsys.readouterr()
        result = json.loads(out or "{}")
        assert status == {True: 0, False: 1, None: 2}[result.get("ok")], err
        return Replayed(status, result, err + "".join(logs))

    logs = []
    monkeypatch.setattr(command, "run_on_ranks", forked)
    return replay


def agrees(replayed, compared="bits", **fields):
    assert replayed.result.get("ok"), replayed.said
    expected = {"first_mismatch": None, "compared": compared, **fields}
    assert {name: replayed.result[name] for name in expected} == expected, replayed.said


@pytest.fixture(scope="module")
def bitwise(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("bitwise"), **BITWISE)
    return dump


@pytest.fixture
def copy(bitwise, tmp_path):
    return shutil.copytree(bitwise, tmp_path / "copy")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_bitwise_run_is_repeated_on_other_ranks_and_left_alone(bitwise, replay):
    before = contents(bitwise), stamps(bitwise)
    found = replay(bitwise, 2, 9, "--ranks=2")
    agrees(found, last_step=6, last_match=6, rows=4, checkpoints=[4, 6])
    assert "the record ends with step 6" in found.said and "Replaying on dp_shard 2" in found.said
    assert (contents(bitwise), stamps(bitwise)) == before


def faulty(step, pick):
    """Makes a job's context in which that step ends by flipping the lowest bit of one element of `pick(step)`."""
    original = TrainStep.__call__

    def call(self, batch):
        result = original(self, batch)
        if self.done == step:
            pick(self.update._optimizer).view(-1).numpy().view(np.int32)[3] ^= 1
        return result

    return mock.patch.object(TrainStep, "__call__", call)


def with_a_wrong_weight(world):
    return faulty(4, lambda optimizer: local(optimizer.weights["norm.weight"]))


def with_a_wrong_moment(world):
    return faulty(4, lambda optimizer: optimizer.state["norm.weight"]["exp_avg_sq"])


@pytest.mark.parametrize(
    ("fault", "figures", "tensor"),
    [
        (with_a_wrong_weight, ["weights_digest"], "norm.weight"),
        pytest.param(with_a_wrong_moment, [], "optimizer.state.norm.weight.exp_avg_sq", marks=pytest.mark.slow),
    ],
)
def test_one_wrong_bit_in_the_run_is_found_and_named(fault, figures, tensor, tmp_path, replay):
    finish(tmp_path, fault, **BITWISE | {"metrics__log_freq": 10, "steps": 4})
    status, result, said = replay(tmp_path, 2, 2)
    assert (status, result["first_mismatch"], result["last_match"]) == (1, 4, 2)
    assert list(result["figures"]) == figures and result["tensors"] == [tensor]
    assert "it may differ from step 3 on" in said and "MISMATCH" in said


@pytest.mark.slow
def test_a_flag_overrides_the_run(bitwise, replay):
    result = replay(bitwise, 2, 4, optimizer__weight_decay=0.2).result
    assert (result["first_mismatch"], result["last_match"], result["tensors_step"]) == (4, 3, 4)
    assert "loss" in result["figures"] and "output.weight" in result["tensors"]


@pytest.mark.slow
def test_another_recipe_is_compared_to_rounding(bitwise, replay):
    found = replay(bitwise, 2, 2, "--ranks=2", tp=2)
    agrees(found, "rounding", checkpoints=[4])
    assert "parallelism.tensor_parallel_degree = 2, was 1" in found.result["reason"]


@pytest.mark.slow
def test_an_ordinary_run_is_fitted_to_one_rank_and_compared_to_rounding(tmp_path, replay):
    finish(tmp_path, **JOB, **SPARSE, pp=2, tp=2, ep=2, schedule="GPipe", microbatches=2, steps=4)
    agrees(replay(tmp_path, 2, 2, "--ranks=1"), "rounding", reason="the run is not bitwise", checkpoints=[4])
    # Only the weights show what the last update did.
    result = replay(tmp_path, 2, 2, "--ranks=1", optimizer__beta1=0.8).result
    assert result["first_mismatch"] == 4 and "output.weight" in result["tensors"]


@pytest.mark.slow
def test_a_bitwise_run_of_a_stream_with_phases_and_experts_replays_on_any_layout(tmp_path, replay):
    texts = [{"text": " ".join(map(str, range(at, at + 40)))} for at in range(200)]
    (data := tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in texts))
    job = BITWISE | SPARSE | {"dataset": None, "data": data, "data__streaming": True, "model__vocab_size": None}
    job |= {"phases": "[{start_step = 1}, {start_step = 4, global_batch_size = 8}]", "dropout": 0.1}
    finish(dump := tmp_path / "run", **job, pp=2, shard=2, ep=2, data__cache_dir=dump / "cache")
    before = stamps(dump)
    for ranks in (1, 2):
        agrees(replay(dump, 2, 4, f"--ranks={ranks}"), checkpoints=[4, 6])
    assert stamps(dump) == before


@pytest.mark.slow
def test_it_follows_a_run_through_the_resumes_that_changed_it(tmp_path, replay):
    finish(tmp_path, **BITWISE, steps=4)
    finish(tmp_path, **BITWISE, steps=6, lr=1e-3)
    agrees(replay(tmp_path, 4, 2), rows=2)
    agrees(replay(tmp_path, 2, 4), rows=4, checkpoints=[4, 6])
    shutil.rmtree(tmp_path / "checkpoint" / "step-4")
    found = replay(tmp_path, 2, 4)
    agrees(found, last_step=4)
    assert "The run went on from step 4 with another" in found.said


@pytest.mark.slow
def test_each_branch_of_a_rewound_run_is_compared_with_its_own_record(copy, replay):
    finish(copy, **BITWISE, checkpoint__load_step=2, data__skip_steps="3")
    assert rows(copy)[3]["loss"] != json.loads((copy / "metrics.1.jsonl").read_text().splitlines()[2])["loss"]
    agrees(replay(copy, 2, 4), record=str(copy / "metrics.jsonl"), checkpoints=[4, 6])
    agrees(replay(copy, "4.rewound", 2), record=str(copy / "metrics.1.jsonl"), checkpoints=[6])


@pytest.mark.slow
def test_a_later_save_may_hold_narrow_weights_alone_or_be_damaged(tmp_path, replay):
    finish(tmp_path, **BITWISE, checkpoint__last_save_model_only=True, checkpoint__export_dtype="bfloat16")
    flip(tmp_path / "checkpoint" / "step-4" / "__0_0.distcp")
    found = replay(tmp_path, 2, 4)
    agrees(found, checkpoints=[6])
    assert "the tensors of step 4 are not compared" in found.said
    found = replay(tmp_path, 2, 4, training__bitwise=False)
    agrees(found, "rounding")
    assert 6 in found.result["checkpoints"]
    assert "holds weights alone" in replay(tmp_path, 6, 1).said


def test_nothing_to_compare_with_is_refused(copy, tmp_path, replay):
    assert "has no step after 6" in replay(copy, 6, 1).said
    lines = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "metrics.jsonl").write_text("".join(lines[:2] + lines[4:]))
    assert "use --steps 3" in replay(copy, 2, 2).said
    assert "is not a checkpoint" in replay(copy, 3, 1).said


@pytest.mark.slow
def test_a_record_that_lies_elsewhere_is_named_by_a_flag(tmp_path, replay):
    finish(tmp_path / "run", **BITWISE, steps=3, checkpoint__folder=tmp_path / "saves" / "checkpoint")
    agrees(replay(tmp_path / "saves", 2, 1))
    (tmp_path / "run").rename(tmp_path / "moved")
    assert "--job.dump_folder" in replay(tmp_path / "saves", 2, 1).said
    agrees(replay(tmp_path / "saves", 2, 1, dump=tmp_path / "moved"), checkpoints=[3])


@pytest.mark.slow
def test_changed_data_is_refused_and_moved_data_is_not(tmp_path, replay):
    tokens = np.random.default_rng(0).integers(101, size=4000)
    np.save(data := tmp_path / "a.npy", tokens)
    finish(dump := tmp_path / "run", **BITWISE, dataset=None, data=data, steps=3)
    moved = data.rename(tmp_path / "b.npy")
    (tmp_path / "job.toml").write_text(f'[training]\ndataset_path = "{moved}"\n[optimizer]\nlr = 1.0')
    agrees(replay(dump, 2, 1, job__config_file=tmp_path / "job.toml"))
    np.save(data, tokens[::-1])
    status, _, said = replay(dump, 2, 1, checkpoint__accept_changes="dataset")
    assert status == 2 and "dataset" in said and "A replay needs the data" in said and "set checkpoint." not in said


@pytest.mark.slow
def test_it_imports_no_plugin_that_a_checkpoint_names(tmp_path, replay):
    (plugin := tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    finish(tmp_path / "run", **JOB, steps=3, plugins=plugin)
    (tmp_path / "imported").unlink()
    assert "--job.plugins" in replay(tmp_path / "run", 2, 1).said and not (tmp_path / "imported").exists()
    agrees(replay(tmp_path / "run", 2, 1, plugins=plugin), "rounding")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["7648c65-stream-experts", "7648c65-conversation-stream", "v1", "v4-record"])
def test_a_stored_run_is_compared_to_rounding(name, tmp_path):
    home = shutil.copytree(ROOT / "tests" / "stored" / name, tmp_path / "copy")
    result = torchtitan("replay", "--checkpoint=run/checkpoint/step-2", "--steps=2", cwd=home)
    assert result.returncode == 0, result.stderr
    assert "to rounding: the run is not bitwise" in result.stdout and "OK: " in result.stdout


@pytest.mark.slow
def test_a_stored_run_says_that_it_resumes_in_the_bitwise_mode(tmp_path):
    home = shutil.copytree(ROOT / "tests" / "stored" / "v4-record", tmp_path / "copy")
    result = torchtitan(
        "train", "--job.config_file=run/config.toml", "--training.bitwise", "--training.steps=5", cwd=home
    )
    assert result.returncode == 0, result.stderr
    assert "Changed since the checkpoint: training.bitwise = true, was false." in result.stdout + result.stderr


@contextlib.contextmanager
def as_an_earlier_release(world):
    unrecorded = mock.Mock(return_value={})
    with mock.patch.object(saving, "platform_of", unrecorded), mock.patch.object(metrics, "platform_of", unrecorded):
        yield


@pytest.mark.slow
def test_dropout_is_replayed_only_from_where_this_release_took_over(tmp_path, replay):
    job = JOB | {"model__dropout": 0.1, "lr_scheduler__total_steps": 8}
    finish(tmp_path, as_an_earlier_release, **job, steps=4)
    finish(tmp_path, **job, steps=6)
    status, _, said = replay(tmp_path, 2, 1)
    assert status == 2 and "An earlier release ran step 3, and its dropout masks" in said
    agrees(found := replay(tmp_path, 4, 2), "rounding", last_match=6)
    assert "earlier release" not in found.said


@pytest.mark.slow
def test_torchrun_starts_its_ranks(bitwise):
    words = ["-m", "torchtitan", "replay", f"--checkpoint={bitwise}/checkpoint/step-4", "--steps=1"]
    result = helpers.run([sys.executable, "-m", "torchtitan.torchrun", "--nproc-per-node=2", *words, "--json"])
    assert result.returncode == 0 and json.loads(result.stdout)["last_match"] == 5, result.stderr


@contextlib.contextmanager
def on_other_hardware(world):
    with mock.patch.object(rounding, "hardware_kind", lambda device: "another processor"):
        yield


@pytest.mark.slow
def test_a_resume_says_when_the_bits_part_and_a_replay_knows_it(tmp_path, replay):
    job, line = BITWISE | {"lr_scheduler__total_steps": 8}, "The bits will no longer be those of an undisturbed run: "
    finish(tmp_path, **job, steps=2)
    assert line not in finish(tmp_path, **job, steps=4, shard=2, recompute="full", balancer="none")
    log = finish(tmp_path, on_other_hardware, **job, steps=6, training__bitwise_microbatch_size=2)
    (said,) = [each for each in log.splitlines() if line in each]
    assert "hardware = 'another processor', was '" in said and "training.bitwise_microbatch_size = 2, was 1" in said
    agrees(replay(tmp_path, 2, 2))
    found = replay(tmp_path, 2, 4)
    agrees(found, "rounding", last_match=6)
    assert "was 'another processor'" in found.result["reason"]
