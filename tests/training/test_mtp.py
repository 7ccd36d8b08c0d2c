"""A job with multi-token prediction among the tools: checkpoints, audits, statistics, estimates and commands."""

import json
import shutil

import pytest

from tests.checkpoint.foreign_models import command
from tests.helpers import case_id, curve, flags, ranks_of, rows
from tests.jobs import assert_identical, finish, refusal, tensors_at
from tests.models.mtp_jobs import MTP
from tests.planning.plans import H100, estimated, job, planned
from tests.planning.plans import JOB as LARGE
from tests.verify.command import verify
from torchtitan.checkpoint.tensors import EMA
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.time_model import step_time
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.resolve import check_recipe

pytestmark = pytest.mark.slow

JOB = {"batch": 4, "local": 4, "steps": 4, "metrics__log_freq": 1, "experts": 4, "model__moe__bias_update_rate": 0.01}
UNCHANGED = {"lr": 1e-30, "steps": 2, "model__moe__bias_update_rate": 0}  # a job that saves what it has loaded
# A plugin with which several ranks report a wrong loss for the depths, and compute the right gradients.
MISREPORTED = """
import torch.distributed as dist
from torchtitan.models.multi_token import MultiTokenLoss
MultiTokenLoss.local_value = lambda self: self._kernel.total * dist.get_world_size()
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    dump = tmp_path_factory.mktemp("trained")
    finish(dump, **JOB, **MTP, training__bitwise=True)
    return dump


def block(tensors, index):
    return {
        name: values for name, values in tensors.items() if name.startswith(f"layers.{index}.") and "counts" not in name
    }


def from_weights(trained, **changes):
    return JOB | UNCHANGED | {"checkpoint__initial_load_path": trained / "checkpoint" / "step-4"} | changes


def test_a_resume_on_a_pipeline_with_audits_and_statistics_repeats_the_run(trained, tmp_path):
    dump = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(dump / "checkpoint" / "step-4")
    tools = {"fault_tolerance__audit_interval": 1, "metrics__layer_stats_freq": 1, "pp": 2, "replicate": 2}
    log = finish(dump, **JOB, **MTP, training__bitwise=True, **tools)
    assert "Resuming" in log and "mtp_loss:" in log
    assert curve(dump, "loss", "mtp_loss") == curve(trained, "loss", "mtp_loss")
    assert_identical(tensors_at(dump, 4), tensors_at(trained, 4))
    assert rows(dump)[4]["layers/3/update_norm"] > 0 and rows(dump)[4]["audited_step"] == 4


def test_a_replay_compares_the_depths_loss(trained, tmp_path, capfd):
    dump = shutil.copytree(trained, tmp_path / "run")
    recorded = rows(dump)
    recorded[4]["mtp_loss"] += 1e-3
    (dump / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in recorded.values()))
    assert run(["replay", f"--checkpoint={dump}/checkpoint/step-2", "--steps=2", "--ranks=2", "--json"]) == 1
    result = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert result["first_mismatch"] == 4 and list(result["figures"]) == ["mtp_loss"]


def test_a_job_takes_the_depths_of_its_initial_weights_and_says_so(trained, tmp_path):
    log = finish(tmp_path, **from_weights(trained))
    assert "depth 2, which this job trains too. Set model.mtp.depth = 0 to drop it." in log
    assert_identical(block(tensors_at(tmp_path, 2), 3), block(tensors_at(trained, 4), 3))


@pytest.mark.parametrize(("depth", "fate"), [(0, "are dropped"), (1, "are dropped"), (3, "start afresh")])
def test_a_job_may_add_depths_to_its_initial_weights_or_drop_them(trained, tmp_path, depth, fate):
    log = finish(tmp_path, **from_weights(trained, model__mtp__depth=depth))
    assert f"model.mtp.depth is {depth}, not 2 as in" in log and f"so the further depths {fate}." in log
    found, before = tensors_at(tmp_path, 2), tensors_at(trained, 4)
    assert [bool(block(found, index)) for index in range(6)] == [index < 2 + depth for index in range(6)]
    for index in range(2 + min(depth, 2)):
        assert_identical(block(found, index), block(before, index))


def test_a_job_that_took_its_depths_from_its_initial_weights_resumes_with_them(trained, tmp_path):
    finish(tmp_path, **from_weights(trained))
    assert "Resuming" in finish(tmp_path, **from_weights(trained, steps=4)) and "mtp_loss" in rows(tmp_path)[4]


def test_a_resume_drops_no_depth_unasked(trained, tmp_path):
    dump, longer = shutil.copytree(trained, tmp_path / "run"), JOB | {"steps": 6, "training__bitwise": True}
    error = refusal(dump, **longer)
    assert "model.mtp.depth is 0, not 2" in error and 'checkpoint.reinitialize = ["layers.(2|3)[.]"]' in error
    finish(dump, **longer, checkpoint__accept_changes="model", checkpoint__reinitialize="layers.(2|3)[.]")
    assert "mtp_loss" not in rows(dump)[6] and not block(tensors_at(dump, 6), 2)


def test_a_resume_may_add_a_depth_and_keeps_the_others_with_their_average(tmp_path):
    job = JOB | MTP | {"steps": 2, "training__ema_decay": 0.9}
    finish(tmp_path, **job | {"model__mtp__depth": 1})
    job |= {"steps": 4, "lr": 1e-30, "pp": 2, "model__moe__bias_update_rate": 0}
    assert "model.mtp.depth is 2, not 1" in refusal(tmp_path, **job)
    finish(tmp_path, **job, checkpoint__accept_changes="model")
    found, before = tensors_at(tmp_path, 4), tensors_at(tmp_path, 2)
    assert_identical(block(found, 2), block(before, 2))
    new = "layers.3.projection.weight"
    assert found[new].std() > 0.01 and found[EMA + new].allclose(found[new])


def test_a_depth_does_not_become_a_layer_of_a_deeper_trunk(trained, tmp_path):
    deeper = from_weights(trained, layers=3, checkpoint__accept_changes="model")
    finish(tmp_path / "grown", **deeper)
    moved = {name.replace("layers.2.", "layers.3."): each for name, each in block(tensors_at(trained, 4), 2).items()}
    assert_identical(block(tensors_at(tmp_path / "grown", 2), 3), moved)
    finish(tmp_path / "deeper", **deeper, checkpoint__reinitialize="layers.[23]")
    finish(tmp_path / "fresh", **JOB | UNCHANGED | MTP | {"layers": 3})
    found, fresh = tensors_at(tmp_path / "deeper", 2), tensors_at(tmp_path / "fresh", 2)
    assert_identical(block(found, 1), block(tensors_at(trained, 4), 1))
    for index in (3, 4):
        assert_identical(block(found, index), block(fresh, index))


def test_eval_and_generate_give_what_the_trunk_alone_does(tmp_path, capfd):
    job = {"steps": 2, "dataset": "sample", "model__vocab_size": None}
    finish(tmp_path / "both", **job | MTP)
    source = {"checkpoint__initial_load_path": tmp_path / "both" / "checkpoint" / "step-2"}
    finish(tmp_path / "trunk", **job | source | {"lr": 1e-30, "model__mtp__depth": 0})
    (tmp_path / "held.txt").write_text("Some text that is held out. " * 9)
    generation = ["generate", "--prompt=The", "--prompt=A longer one", "--seed=1", "--max-new-tokens=6"]
    scoring = ["eval", f"--data={tmp_path}/held.txt", "--seq-len=36"]

    def report(name, *words):
        capfd.readouterr()
        exact = ["--training.mixed_precision_param=float32", "--job.device=cpu", "--json"]
        assert command(*words, f"--checkpoint={tmp_path}/{name}/checkpoint/step-2", *exact) == 0
        return json.loads(capfd.readouterr().out)

    assert report("both", *generation, "--ranks=2")["samples"] == report("trunk", *generation)["samples"]
    piped = report("both", *scoring, "--ranks=2", "--parallelism.pipeline_parallel_degree=2")
    assert piped["loss"] == pytest.approx(report("trunk", *scoring)["loss"], abs=1e-5)


def test_verify_sees_a_fault_in_the_depths_loss_alone(tmp_path, capsys):
    layout = MTP | {"tp": 1, "pp": 2}
    assert verify(capsys, **layout)["ok"]
    (plugin := tmp_path / "faulty.py").write_text(MISREPORTED)
    result = verify(capsys, **layout, plugins=plugin)
    assert result["max_loss_error"] > 1 and result["max_grad_error"] < 1e-4


def test_plan_counts_the_depths_and_offers_layouts_that_hold_them(capsys):
    words = flags(LARGE, batch=64, layers=8)
    (without, *_), layouts = (planned(capsys, 16, *words, f"--model.mtp.depth={depth}")["layouts"] for depth in (0, 2))
    for layout in layouts:
        assert check_recipe(load_config([*words, "--model.mtp.depth=2", *layout["flags"]]), 16).cost.mtp_depth == 2
    assert layouts[0]["tokens_per_second"] < 0.8 * without["tokens_per_second"]


@pytest.mark.parametrize(
    "case",
    [
        {"shard": 8, "local": 4},
        {"shard": 2, "tp": 4, "local": 4, "recompute": "full"},
        {"pp": 2, "shard": 2, "local": 8, "layers": 4},
    ],
    ids=case_id,
)
def test_the_formulas_count_the_depths(case):
    plain, case = {"layers": 2} | case, {"layers": 2} | case | {"model__mtp__depth": 2}
    without, recipe = (check_recipe(job(**each), ranks_of(case)) for each in (plain, case))
    assert HEADROOM < worst_footprint(recipe, H100).tensors / estimated(**case).worst.tensors < 1.12
    if "pp" not in case:
        flops = recipe.cost.flops_per_token(4096) / without.cost.flops_per_token(4096)
        assert step_time(recipe, H100).compute / step_time(without, H100).compute == pytest.approx(flops, rel=0.1)
