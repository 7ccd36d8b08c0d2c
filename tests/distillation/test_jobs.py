"""A job that distils, among the tools: refusals, resumes, audits, `replay`, `verify` and the student's later uses."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.chats import save_tokenizer
from tests.checkpoint.disturbances import flip
from tests.checkpoint.foreign_models import command
from tests.distillation.jobs import STUDENT, taught_by, teacher_in
from tests.helpers import case_id, curve, flags, ranks_of, rows, tiny, torchtitan
from tests.jobs import assert_identical, finish, refusal, tensors_at
from tests.models.mtp_jobs import MTP, chats, packed
from tests.parallel.bits import bits_of, differing
from tests.parallel.cases import SPARSE
from tests.verify.command import verify
from torchtitan.checkpoint.interop.conversion import export_checkpoint
from torchtitan.checkpoint.open import open_any
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import allocate, build_module
from torchtitan.recipe.resolve import check_recipe, runnable_recipe
from torchtitan.runtime.world import single_process_world
from torchtitan.training.job import build_job
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import one_process

slow = pytest.mark.slow
ODD_HEADS = Path(__file__).with_name("odd_heads.py")
ODD = {"plugins": ODD_HEADS, "model__name": "odd_head"}
FIGURES = "loss", "distillation_loss", "grad_norm"
# A plugin with which the ranks of tensor parallelism report only their own columns' divergence.
UNSUMMED = """
from torchtitan.models.distillation import DistillationLoss
DistillationLoss.local_value = lambda self: self.kernel.total * self._scale
"""
# A plugin that kills its rank in the fourth step.
KILLER = """
import os, signal
from torchtitan.training.step import TrainStep
step = TrainStep.__call__
TrainStep.__call__ = lambda self, batch: os.kill(os.getpid(), signal.SIGKILL) if self.done == 3 else step(self, batch)
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def trained(teacher, tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("student"), **taught_by(teacher, training__bitwise=True))
    return dump


@pytest.mark.parametrize(
    ("teachers", "layout", "fault"),
    [
        ({"layers": 1}, {"pp": 2}, "pipeline_parallel_degree = 2 is more than the model's 1 layers"),
        ({"experts": 3}, {"shard": 2, "ep": 2}, "expert_parallel_degree = 2 does not divide the model's 3 experts"),
        (ODD, {"plugins": ODD_HEADS, "training__bitwise": True}, "training.bitwise cannot keep the bits"),
        (ODD, {"plugins": ODD_HEADS, "seq_len": 2048}, "training.seq_len"),
    ],
)
def test_a_teacher_that_does_not_suit_the_job_is_refused_before_any_rank_starts(teachers, layout, fault, tmp_path):
    config = tiny(**taught_by(teacher_in(tmp_path, **teachers), **layout))
    with pytest.raises(InputError, match=rf"distillation\.teacher = .*{fault}"):
        runnable_recipe(config, ranks_of(layout))


def test_a_folder_with_no_model_is_refused_and_idle_keys_are_noted(tmp_path):
    with pytest.raises(InputError, match=r"distillation\.teacher = .*holds no model"):
        check_recipe(tiny(**taught_by(tmp_path)), 1)
    with pytest.raises(InputError, match=r"distillation\.teacher = .*no such folder"):
        check_recipe(tiny(**taught_by(tmp_path / "moved")), 1)
    notes = check_recipe(tiny(distillation__weight=0.9), 1).notes()
    assert "distillation.weight: no effect, since distillation.teacher is unset." in notes


def test_a_teacher_with_no_tokenizer_is_not_given_the_built_in_ones_ids(tmp_path):
    teacher = teacher_in(tmp_path / "teacher", model__vocab_size=2256)
    export_checkpoint(single_process_world(), Config(), str(teacher), str(bare := tmp_path / "bare"), None)
    for file in bare.glob("*token*"):
        file.unlink()
    error = refusal(tmp_path / "student", **taught_by(bare, dataset="sample", model__vocab_size=2256))
    assert "It has no tokenizer, and this job names none" in error


def test_a_teacher_whose_tokenizer_gives_other_ids_is_refused(tmp_path):
    other = teacher_in(tmp_path / "teacher", model__tokenizer_path=save_tokenizer(tmp_path / "tokenizer"))
    error = refusal(tmp_path / "student", **taught_by(other))
    assert f"distillation.teacher = '{other}': Its tokenizer gives other ids than the built-in" in error
    assert not (tmp_path / "student" / "metrics.jsonl").exists()


@slow
def test_a_damaged_teacher_is_refused_by_name(teacher, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    flip(next(copy.glob("*.distcp")))
    assert "distillation.teacher" in (error := refusal(tmp_path / "student", **taught_by(copy))) and "damaged" in error


def both_divergences(world, config):
    """Returns the first step's, and that of the two whole modules."""
    job = build_job(config, world)
    batch, theirs = job.feed.next(), build_module(job.recipe.teacher.shape)
    allocate(theirs, world.device)
    source = open_any(config.distillation.teacher, config, world).tensors
    source.read({name: TensorShard.of(weight) for name, weight in theirs.named_parameters()})
    tokens, positions, _ = batch.local_batches[0]
    with torch.no_grad():
        log_q, log_p = (
            (each(tokens, positions)[..., :101] / 2).log_softmax(-1) for each in (*job.model.stages, theirs)
        )
    expected = F.kl_div(log_q, log_p, log_target=True, reduction="sum") / tokens.numel()
    return job.step(batch).figures()["distillation_loss"], expected.item()


def traces(world, configs):
    return [trace(world, config) for config in configs]


def assert_as_one_process(cases):
    configs = [tiny(**case) for case in cases]
    plain = [replace(one_process(config), {"debug.reference_kernels": True}) for config in configs]
    (expected,), found = run_ranks(1, "cpu", traces, plain), run_ranks(ranks_of(cases[0]), "cpu", traces, configs)
    for case, reference, ranks in zip(cases, expected, zip(*found, strict=True), strict=True):
        result = compare(reference, ranks)
        assert result.ok and reference.distillation_losses, f"{case_id(case)}\n{result}"


@slow
def test_a_plugins_teacher_keeps_its_bias_and_scale_or_is_refused(teacher, tmp_path):
    job = taught_by(teacher_in(tmp_path / "before", **ODD, model__before=0.5), plugins=ODD_HEADS, steps=2)
    ((found, expected),) = run_ranks(1, "cpu", both_divergences, tiny(**job))
    assert found == pytest.approx(expected, rel=1e-5) and expected > 0.1
    assert_as_one_process([job | {"tp": 2}, job | {"pp": 2, "model__name": "gpt2"}])
    job |= {"distillation__teacher": teacher_in(tmp_path / "after", **ODD, model__after=0.5)}
    assert "changes the logits after its output layer" in refusal(tmp_path / "refused", **job)
    assert "computes its own loss" in refusal(tmp_path / "student", **taught_by(teacher, **ODD))


@slow
def test_it_composes_with_depths_phases_masks_freezing_and_the_compiler(tmp_path):
    # The teacher's own depth is left out.
    job = taught_by(teacher_in(tmp_path, **MTP | {"model__vocab_size": 2010}), steps=3, **packed(tmp_path, [2, 9, 20]))
    phases = {"phases": "[{start_step = 2, seq_len = 24, global_batch_size = 6, local_batch_size = 6}]"}
    compiled = {"compile__enable": True, "compile__backend": "aot_eager", "recompute": "none"}
    assert_as_one_process(
        [
            job | MTP | {"tp": 2, "dropout": 0.1},
            job | phases | {"pp": 2, "tied": True},
            job | {"pp": 2, "training__freeze": "tok_embeddings,layers.0,output"},
            job | {"shard": 2, "batch": 5, "local": 2, "parallelism__fsdp_keep_unsharded": "weights"},
            job | compiled | {"cp": 2},
        ]
    )


@slow
def test_adapters_are_distilled_into_and_from(trained, teacher, tmp_path):
    adapters = {"lora__rank": 2, "lora__targets": ".", "steps": 2}
    assert_as_one_process([taught_by(teacher, **adapters, tp=2)])
    base = {"checkpoint__initial_load_path": trained / "checkpoint" / "step-4"}
    finish(tmp_path / "adapted", **taught_by(teacher, **adapters, **base, lr=0.03))
    finish(tmp_path / "student", **taught_by(tmp_path / "adapted", **base, steps=1))
    assert rows(tmp_path / "student")[1]["distillation_loss"] > 1e-5  # its base alone would give 0


@slow
def test_every_layout_has_the_same_bits(tmp_path):
    keys = chats(tmp_path)
    theirs = {name: keys[name] for name in ("model__tokenizer_path",)} | {"model__vocab_size": 2400}
    job = taught_by(teacher_in(tmp_path / "teacher", **SPARSE | theirs), **keys, steps=2, precision="bfloat16")
    layouts = [{}, {"threads": 2}, {"shard": 2, "ep": 2}, {"pp": 2}, {"replicate": 3}, {"tp": 2}, {"tp": 2, "pp": 2}]
    *plain, split, pipelined = bits_of(*(job | layout for layout in layouts))
    assert plain[0][1, "distillation_loss"] > 0.01
    assert [differing(each, plain[0]) for each in plain[1:]] == [[]] * 4
    assert not differing(pipelined, split)


def test_a_resume_on_a_pipeline_with_audits_repeats_the_run_from_a_moved_teacher(trained, teacher, tmp_path):
    dump, moved = shutil.copytree(trained, tmp_path / "run"), shutil.copytree(teacher.parents[1], tmp_path / "teacher")
    shutil.rmtree(dump / "checkpoint" / "step-4")
    log = finish(dump, **taught_by(moved, training__bitwise=True, fault_tolerance__audit_interval=1, pp=2))
    assert "Resuming" in log and "kl:" in log and rows(dump)[4]["audited_step"] == 4
    assert curve(dump, *FIGURES) == curve(trained, *FIGURES)
    assert_identical(tensors_at(dump, 4), tensors_at(trained, 4))


@slow
def test_a_killed_job_resumes_bit_for_bit(teacher, tmp_path):
    (killer := tmp_path / "killer.py").write_text(KILLER)
    job = taught_by(teacher, checkpoint__enable=True, checkpoint__interval=2, tp=2, precision="bfloat16")
    finish(tmp_path / "whole", **job)
    words = "train", "--ranks=2", "--max-restarts=0", *flags(**job, plugins=killer, dump=tmp_path / "killed")
    assert torchtitan(*words).returncode != 0 and 4 not in rows(tmp_path / "killed")
    assert "Resuming" in finish(tmp_path / "killed", **job)
    assert curve(tmp_path / "killed", *FIGURES) == curve(tmp_path / "whole", *FIGURES)
    assert_identical(tensors_at(tmp_path / "killed", 4), tensors_at(tmp_path / "whole", 4))


@slow
def test_a_resume_notices_another_teacher_but_not_another_precision(trained, tmp_path):
    dump = shutil.copytree(trained, tmp_path / "run")
    job = taught_by(teacher_in(tmp_path / "same"), steps=5, tp=2, precision="bfloat16")
    assert "Resuming" in finish(dump, **job)
    job["steps"] = 6
    for change in ({"model__rope_theta": 500}, {"seed": 12}):
        teacher_in(tmp_path / "same", **change)
        error = refusal(dump, **job)
        assert "is another model" in error and 'checkpoint.accept_changes = ["teacher"]' in error
    assert "not that of distillation.teacher_digest" in refusal(dump, **job, distillation__teacher_digest="abc")
    assert "Accepting a change in the teacher" in finish(dump, **job, checkpoint__accept_changes="teacher")


@slow
def test_a_replay_compares_the_divergence(trained, tmp_path, capfd):
    dump = shutil.copytree(trained, tmp_path / "run")
    recorded = rows(dump)
    recorded[4]["distillation_loss"] += 1e-3
    (dump / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in recorded.values()))
    assert command("replay", f"--checkpoint={dump}/checkpoint/step-2", "--steps=2", "--ranks=2", "--json") == 1
    result = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert result["first_mismatch"] == 4 and list(result["figures"]) == ["distillation_loss"]


@slow
def test_verify_covers_the_divergence_with_a_small_teacher(tmp_path, capsys):
    # Only its sizes are read.
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "llama", "vocab_size": 32000}))
    job = {"distillation__teacher": tmp_path, "distillation__temperature": 2}
    result = verify(capsys, **job)
    assert result["ok"] and "distillation.teacher: random weights, of width 64" in result["changes"]
    assert verify(capsys, "--bitwise", **job, tp=1, pp=2)["ok"]
    (plugin := tmp_path / "unsummed.py").write_text(UNSUMMED)
    assert not verify(capsys, **job, plugins=plugin)["ok"]


@slow
def test_the_student_is_saved_and_used_without_its_teacher(tmp_path):
    text = {"dataset": "sample", "model__vocab_size": None, "steps": 2}
    teacher = teacher_in(tmp_path / "teacher", model__vocab_size=None)
    finish(tmp_path / "taught", **taught_by(teacher, **text))
    finish(tmp_path / "alone", **STUDENT | text)
    assert tensors_at(tmp_path / "taught", 2).keys() == tensors_at(tmp_path / "alone", 2).keys()
    assert rows(tmp_path / "taught")[1]["loss"] == rows(tmp_path / "alone")[1]["loss"]
    shutil.rmtree(teacher)
    checkpoint, file = f"--checkpoint={tmp_path / 'taught'}", f"--job.config_file={tmp_path / 'taught/config.toml'}"
    assert command("eval", checkpoint, file, "--validation.steps=1", "--validation.dataset=sample") == 0
    assert command("generate", checkpoint, file, "--prompt=The", "--max-new-tokens=2") == 0
    assert command("checkpoint", "export", tmp_path / "taught", tmp_path / "export") == 0
