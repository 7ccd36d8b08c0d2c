"""A model with more layers, or with experts, starts from a smaller one and keeps what that has learned."""

import functools
import re
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint.disturbances import contents, signal_during
from tests.checkpoint.foreign_models import SIZELESS, make_model
from tests.checkpoint.interop.writers import write_upstream
from tests.checkpoint.loaded import loaded_state
from tests.helpers import ROOT, case_id, flags, rows
from tests.jobs import assert_identical, attempt, finish, refusal, tensors_at
from tests.models.in_transformers import MODELS, SPARSE_MODELS, TOKENS, make, reload
from torchtitan.checkpoint.interop.conversion import export_checkpoint
from torchtitan.checkpoint.tensors import EMA, moment_name
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.resume import resume_job
from torchtitan.training.start import find_start

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

JOB = {"training__ema_decay": 0.9, "lr": 0.03, "lr_scheduler__total_steps": 8, "steps": 3}
STACK = {"checkpoint__grow_layers": "stack"}
SLICED = {"experts": 4, "model__moe__hidden_dim": 24}
OWN_MODULE = {"plugins": ROOT / "tests/models/own_module.py", "model__name": "own"}
MTP = {"model__mtp__depth": 2}


def outcomes(world, cases):
    """Returns for each job its logits and the tensors that two steps of descent leave alone, or else its refusal."""
    found = []
    for case in cases:
        config = load_config(flags(SIZELESS, **case))
        try:
            job, _ = resume_job(config, find_start(config, world), world)
        except InputError as error:
            found.append(str(error))
            continue
        (model,), logits = job.model.stages, []
        for _ in range(2):
            model.zero_grad()
            logits.append(model(TOKENS))
            F.cross_entropy(logits[-1][:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad.sign()
        idle = [name for name, weight in model.named_parameters() if not weight.grad.any()]
        found.append((logits[0].detach().numpy(), idle))
    return found


def started_from(folder, *cases):
    return run_ranks(1, "cpu", outcomes, [{"checkpoint__initial_load_path": folder, **case} for case in cases])[0]


def assert_keeps_function_and_learns(parent, outcome):
    assert not isinstance(outcome, str), outcome
    logits, idle = outcome
    with torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(logits), parent(TOKENS, use_cache=False).logits, rtol=0, atol=5e-5)
    assert not idle


@pytest.mark.slow(except_first=2)
@pytest.mark.parametrize("kind", [*MODELS, *SPARSE_MODELS])
def test_each_family_keeps_its_logits_with_appended_layers_and_with_experts(tmp_path, kind):
    parent = make(tmp_path, kind, **(MODELS | SPARSE_MODELS)[kind])
    cases = [{"layers": 9}, {"layers": 5, "experts": 4}] if kind in MODELS else [{"layers": 9}]
    for outcome in started_from(tmp_path, *cases):
        assert_keeps_function_and_learns(parent, outcome)


def moe(**options):
    return {"experts": 8} | {f"model__moe__{name}": value for name, value in options.items()}


def test_every_kind_of_mixture_starts_as_the_mlp(tmp_path):
    parent = make_model(tmp_path)  # its MLP has 40 hidden units
    cases = [
        moe(score="sigmoid", route_scale=2.5, top_k=3, first_dense_layers=1),
        moe(hidden_dim=56, n_shared_experts=1, shared_expert_gate=True),
        moe(hidden_dim=14, top_k=4, route_scale=0.7),
        moe(hidden_dim=16, n_shared_experts=1, shared_expert_gate=True, n_groups=2, top_groups=1, score="sigmoid"),
        moe(hidden_dim=8, n_shared_experts=6, normalize_weights=False),
        moe(top_k=8, normalize_weights=False),
        {"model__name": "mixtral", "experts": 4, "model__ffn_hidden_dim": 20, "layers": 3},
    ]
    for outcome in started_from(tmp_path, *cases):
        assert_keeps_function_and_learns(parent, outcome)


def test_a_growth_that_cannot_keep_the_function_says_which_setting_would(tmp_path):
    parent = make_model(tmp_path)
    narrow, unscaled, unsaid, wider, shallower = started_from(
        tmp_path,
        moe(hidden_dim=12),
        moe(normalize_weights=False),
        {"model__name": "mixtral"},
        {"layers": 3, "model__dim": 48, "checkpoint__accept_changes": "model"},
        {"layers": 1, "experts": 4, "checkpoint__accept_changes": "model"},
    )
    assert "model.moe.hidden_dim = 40, or make model.moe.top_k and the number of experts multiples of 4" in narrow
    assert "model.moe.normalize_weights = false" in unscaled and "set model.moe.n_experts = 8" in unsaid
    assert "would discard the trained" in wider and "would discard the trained" in shallower
    assert_keeps_function_and_learns(parent, *started_from(tmp_path, moe(hidden_dim=12, top_k=4)))


@pytest.mark.slow
def test_a_layer_is_never_a_copy_of_another_kind(tmp_path):
    make(tmp_path / "windows", "gemma3_text", **MODELS["gemma3_text"])
    make(tmp_path / "sparse", "deepseek_v3", **SPARSE_MODELS["deepseek_v3"])
    for folder, setting in (
        ("windows", "sliding_window_layers = [0, 1, 3, 4, 5, 7]"),
        ("sparse", "moe.dense_layers = [0, 4]"),
    ):
        key, value = setting.split(" = ")
        mended = {f"model__{key.replace('.', '__')}": value.strip("[]").replace(" ", "")}
        refused, stacked = started_from(tmp_path / folder, STACK | {"layers": 8}, STACK | {"layers": 8} | mended)
        assert "of another kind" in refused and f"model.{setting}" in refused and not stacked[1]
    (other,) = started_from(tmp_path / "sparse", {"experts": 16, "checkpoint__accept_changes": "model"})
    assert "would discard the trained layers.1.moe" in other


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns the folder of a run with these settings, which has saved steps 2 and 3."""

    @functools.cache
    def get(**case):
        finish(dump := tmp_path_factory.mktemp("parent"), **JOB | case)
        return dump

    return get


def going_on_from(parent, **case):
    whole = {
        "checkpoint__initial_load_path": parent / "checkpoint/step-2",
        "checkpoint__initial_load_model_only": False,
    }
    return JOB | whole | case


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("family", "growth"),
    [
        (MTP, SLICED | {"layers": 3}),
        ({"model__name": "gpt_oss", "experts": 0, "model__swiglu_limit": 0.2}, SLICED | {"model__moe__route_scale": 3}),
        ({"model__name": "olmo_hybrid", "model__linear_value_heads": 12}, {"layers": 5}),
        ({"model__name": "llama2", "optimizer__name": "Muon"}, SLICED | {"layers": 4, "pp": 2, "tp": 2}),
    ],
    ids=["multi-token prediction", "biases", "hybrid", "Muon"],
)
def test_the_first_step_has_the_loss_that_the_parent_had(trained, tmp_path, family, growth):
    parent = trained(**family)
    before = contents(parent)
    log = finish(tmp_path, **going_on_from(parent, **family | growth))
    assert "Growing" in log and "afresh" not in log and contents(parent) == before
    for name in {"loss", "mtp_loss"} & rows(parent)[3].keys():
        assert rows(tmp_path)[3][name] == pytest.approx(rows(parent)[3][name], abs=2e-6)
    for name, stack in tensors_at(tmp_path, 3).items():
        if re.fullmatch(r"layers\.0\.moe\.experts\.w\d", name):
            assert not torch.equal(stack[0], stack[2])


def test_the_state_comes_along_and_new_tensors_count_their_own_steps(trained, tmp_path):
    old = tensors_at(trained(**MTP), 2)
    growth = {"layers": 3, "experts": 4, "model__moe__route_scale": 2, "model__moe__n_shared_experts": 1}
    new = loaded_state(tmp_path, **going_on_from(trained(**MTP), **MTP | growth))
    for name in (name for name in old if "feed_forward" not in name):
        moved = re.sub(r"layers\.([23])", lambda match: f"layers.{int(match[1]) + 1}", name)
        assert torch.equal(new[moved], old[name]), name
    dense, experts = "layers.3.feed_forward.w2.weight", "layers.4.moe.experts.w2"
    assert_identical(new[EMA + experts][3], old[EMA + dense] / 2)
    # An expert gets a quarter of the gradient, from half of the tokens, and the route's scale doubles it.
    for key, factor in {"exp_avg": 1 / 2, "exp_avg_sq": 1 / 2, "step": 1}.items():
        assert (new[moment_name(experts, key)] == old[moment_name(dense, key)] * factor).all()
    fresh = [name for name in new if re.match(r"layers\.2\.|layers.*(router|shared)", name)]
    assert len(fresh) == 29
    for name in fresh:
        assert not any(new[moment_name(name, key)].any() for key in ("exp_avg", "exp_avg_sq", "step"))
        assert torch.equal(new[EMA + name], new[name])


def test_stacked_layers_are_copies_with_their_state(trained, tmp_path):
    old = tensors_at(trained(), 2)
    expected = dict(old)
    for index in (2, 3, 4):
        expected |= {name.replace(f"layers.{index % 2}.", f"layers.{index}."): each for name, each in old.items()}
    assert_identical(loaded_state(tmp_path, **going_on_from(trained(), layers=5, **STACK)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"shard": 3}, {"shard": 2, "ep": 2, "tp": 2}, {"replicate": 2, "pp": 2}], ids=case_id
)
def test_every_layout_grows_the_same_bits(trained, tmp_path, layout):
    mixture = moe(hidden_dim=18, n_shared_experts=1, route_scale=2.5)  # the experts have units to spare
    for growth in (mixture | {"layers": 4}, SLICED | STACK | {"layers": 4}):
        job = going_on_from(trained(), **growth)
        assert_identical(loaded_state(tmp_path, **job, **layout), loaded_state(tmp_path, **job))


@pytest.mark.slow
def test_a_grown_job_resumes_after_a_kill_on_other_ranks_with_the_same_bits(trained, tmp_path):
    job = going_on_from(trained(), **SLICED, layers=4, steps=6, training__bitwise=True)
    finish(tmp_path / "calm", **job)
    with pytest.raises(RunError, match="Rank 1 died"):
        attempt(tmp_path / "killed", functools.partial(signal_during, 3, signal.SIGKILL), **job, shard=2, ep=2)
    log = finish(tmp_path / "killed", **job, pp=2)
    assert "killed/checkpoint/step-4" in log and "Growing" not in log
    assert_identical(tensors_at(tmp_path / "killed", 6), tensors_at(tmp_path / "calm", 6))


def test_a_resume_grows_only_if_it_says_so_and_keeps_the_smaller_checkpoints(trained, tmp_path):
    dump, job = shutil.copytree(trained(), tmp_path / "run"), JOB | {"steps": 4, "experts": 4}
    before, accepted = contents(dump / "checkpoint"), {"checkpoint__accept_changes": "model"}
    error = refusal(dump, **job)
    assert "model.moe.n_experts is 4, not 0" in error and "reinitialize" not in error
    assert "keep_latest_k would then delete" in refusal(dump, **job, **accepted, checkpoint__keep_latest_k=2)
    assert "Growing 2 MLPs into experts" in finish(dump, **job, **accepted)
    assert before.items() < contents(dump / "checkpoint").items()


@pytest.mark.slow
def test_a_trained_depth_never_becomes_a_block_of_another_kind(trained, tmp_path):
    family = MTP | {"model__name": "gpt_oss", "model__sliding_window": 8}
    job = going_on_from(trained(**family), **family, layers=3)
    assert 'add "layers.(2|3)[.]" to checkpoint.reinitialize' in refusal(tmp_path, **job)
    log = finish(tmp_path, **job, checkpoint__reinitialize="layers.(2|3)[.]", checkpoint__accept_changes="model")
    assert "start afresh: layers.3." in log
    assert rows(tmp_path)[3]["loss"] == pytest.approx(rows(trained(**family))[3]["loss"], abs=2e-6)


@pytest.mark.slow
def test_growth_with_frozen_layers(trained, tmp_path):
    parent = trained(training__freeze="layers.0")
    stacked = going_on_from(parent, **STACK, layers=4, training__freeze="layers.[01]")
    finish(tmp_path / "stacked", **stacked)
    found = tensors_at(tmp_path / "stacked", 3)
    assert [found[moment_name(f"layers.{index}.ffn_norm.weight", "step")] for index in (2, 3)] == [1, 3]
    error = refusal(tmp_path / "dead", **going_on_from(parent, layers=3, training__freeze="w2"))
    assert "could never learn" in error and "layers.2.feed_forward.w2.weight" in error


@pytest.mark.slow
def test_adapters_train_on_a_grown_base_but_do_not_grow(trained, tmp_path):
    job = {"checkpoint__initial_load_path": trained() / "checkpoint/step-2", "steps": 2, "lora__rank": 2}
    finish(tmp_path / "same", **job)
    job |= {"layers": 3, "experts": 4}
    finish(tmp_path / "grown", **job)
    assert rows(tmp_path / "grown")[1]["loss"] == pytest.approx(rows(tmp_path / "same")[1]["loss"], abs=2e-6)
    assert "Growing" not in finish(tmp_path / "grown", **job | {"steps": 3})
    assert tensors_at(tmp_path / "grown", 3)["layers.2.attention.wq.lora_b"].any()
    assert "could never learn" in refusal(tmp_path / "dead", **job, lora__targets="wq")
    job["checkpoint__initial_load_path"] = tmp_path / "same/checkpoint/step-2"
    assert "has adapters, which cannot grow" in refusal(tmp_path / "again", **job)
    assert "Growing" in finish(tmp_path / "again", **job | {"lora__rank": 0})


@pytest.mark.slow
def test_a_module_of_its_own_gets_new_layers_only_if_they_are_named(tmp_path):
    job = OWN_MODULE | {"steps": 2}
    finish(tmp_path, **job)
    job |= {"steps": 3, "layers": 3, "checkpoint__accept_changes": "model"}
    assert '"h.(2)[.]" to checkpoint.reinitialize' in refusal(tmp_path, **job)
    assert "start afresh: h.2." in finish(tmp_path, **job, checkpoint__reinitialize="h.(2)[.]")


@pytest.mark.slow
def test_other_formats_grow(trained, tmp_path):
    upstream = write_upstream(tensors_at(trained(model__dim=48, training__ema_decay=None), 2), "new", tmp_path / "up")
    whole = {"model__n_heads": 12, "checkpoint__initial_load_model_only": False}
    for folder, job in ((ROOT / "tests/stored/v1/run/checkpoint/step-2", {}), (upstream, whole)):
        same, grown = started_from(folder, job, job | {"layers": 3, "experts": 4})
        torch.testing.assert_close(grown[0], same[0], rtol=0, atol=1e-5)


def export(world, source, target):
    export_checkpoint(world, Config(), source, target, None)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("kind", "growth", "exported"),
    [
        ("llama", SLICED | {"layers": 5}, "mixtral"),
        ("mistral", {"experts": 4, "layers": 6}, "mixtral"),
        ("qwen3", SLICED, "qwen3_moe"),
        ("gemma3_text", {"layers": 7}, "gemma3_text"),
    ],
)
def test_a_grown_model_exports_with_its_parents_logits(tmp_path, kind, growth, exported):
    parent = make(tmp_path / "parent", kind, **({} if kind == "qwen3" else MODELS.get(kind, {})))
    sizeless = {name.replace(".", "__"): None for name in ("model.dim", "model.n_heads", "model.n_kv_heads")}
    sizeless |= {"model__head_dim": None, "model__ffn_hidden_dim": None, "layers": None}
    finish(tmp_path, **sizeless | growth, checkpoint__initial_load_path=tmp_path / "parent", steps=1, lr=0)
    run_ranks(1, "cpu", export, str(tmp_path / "checkpoint/step-1"), str(tmp_path / "export"))
    grown = reload(tmp_path / "export")
    assert grown.config.model_type == exported
    with torch.no_grad():
        torch.testing.assert_close(grown(TOKENS).logits, parent(TOKENS).logits, rtol=0, atol=5e-5)


@pytest.mark.parametrize(("family", "is_noted"), [("llama3", False), ("gemma3", True)])
def test_a_growth_that_cannot_be_exported_says_so_before_it_trains(tmp_path, family, is_noted):
    finish(tmp_path / "dense", model__name=family, steps=1)
    parent = {"model__name": family, "checkpoint__initial_load_path": tmp_path / "dense/checkpoint/step-1"}
    log = finish(tmp_path / "sparse", **parent, model__moe__n_experts=4, steps=1)
    assert ("`checkpoint export` will refuse it" in log) == is_noted


def test_a_list_that_ends_with_the_parents_layers_has_a_note(tmp_path):
    job = {"model__sliding_window": 4, "steps": 1}
    finish(tmp_path / "parent", **job, layers=2, model__sliding_window_layers="0")
    job |= {"layers": 4, "checkpoint__initial_load_path": tmp_path / "parent/checkpoint/step-1"}
    assert "pattern, set it to [0, 2]" in finish(tmp_path / "kept", **job, model__sliding_window_layers="0")
    assert "pattern" not in finish(tmp_path / "continued", **job).replace(str(tmp_path), "")
