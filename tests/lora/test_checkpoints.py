"""What a job with adapters saves, how it finds its base again, and what it refuses."""

import contextlib
import functools
import json
import shutil
from unittest import mock

import pytest
import torch

from tests.helpers import curve, tiny
from tests.jobs import assert_identical, finish, refusal, saved, tensors_at
from torchtitan.checkpoint.interop.conversion import export_checkpoint
from torchtitan.checkpoint.open import open_any
from torchtitan.checkpoint.tensors import EMA, read_whole, weight_shapes
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe
from torchtitan.runtime.world import single_process_world
from torchtitan.training.adapter_base import narrow_base

LORA = {"lora__rank": 2, "lora__alpha": 6, "steps": 4}


def stored(location, *words):
    tensors = open_any(str(location), load_config(words), single_process_world()).tensors
    return {name: read_whole(tensors, name) for name in weight_shapes(tensors)}


def export(source, destination, **options):
    export_checkpoint(single_process_world(), Config(), str(source), str(destination), None, **options)


def base_of(dump, step):
    return json.loads((dump / f"checkpoint/step-{step}/state.json").read_text())["adapters"]["base"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Has a `parent` run, the exports of its steps 2 and 4 as `other` and `base`, and `run` with adapters on `base`."""
    home = tmp_path_factory.mktemp("lora")
    finish(home / "parent", steps=4, tied=True)
    export(home / "parent/checkpoint/step-2", home / "other")
    export(home / "parent", home / "base")
    finish(home / "run", **on(home / "base"))
    return home


def on(base, **changes):
    return LORA | {"tied": True, "checkpoint__initial_load_path": base} | changes


def test_a_checkpoint_holds_the_adapters_and_reads_as_the_merged_model(shared):
    own, base = tensors_at(shared / "run", 4), stored(shared / "base")
    assert own and all("lora_" in name for name in own)
    assert saved(shared / "run") == ["step-2", "step-4"]
    assert base_of(shared / "run", 4)["location"] == str(shared / "base")
    expected = dict(base)
    for name in (name for name in own if name.endswith("lora_a")):
        a, b = own[name], own[name.replace("lora_a", "lora_b")]
        assert b.any()
        expected[name.replace("lora_a", "weight")] = base[name.replace("lora_a", "weight")] + 3 * b @ a
    torch.testing.assert_close(stored(shared / "run"), expected)


def test_a_base_that_moved_is_found_by_its_digest_and_no_other_is_taken(shared, tmp_path):
    dump = shutil.copytree(shared / "run", tmp_path / "run")
    shutil.rmtree(dump / "checkpoint/step-4")
    moved, digest = tmp_path / "moved", base_of(dump, 2)["digest"]
    (shared / "base").rename(moved)
    try:
        with pytest.raises(InputError, match=f"digest {digest}.*Set lora.base_path"):
            stored(dump)
        with pytest.raises(InputError, match="other is not that base"):
            stored(dump, f"--lora.base_path={shared / 'other'}")
        assert stored(dump, f"--lora.base_path={moved}")
        finish(dump, **on(moved))
    finally:
        shutil.copytree(moved, shared / "base")
    assert_identical(tensors_at(dump, 4), tensors_at(shared / "run", 4))
    assert base_of(dump, 4)["location"] == str(moved)
    assert "other is not that base" in refusal(dump, **on(shared / "other", steps=6))


def verified(capsys, folder, *words):
    capsys.readouterr()
    status = run(["checkpoint", "verify", str(folder), "--json", *words])
    return status, json.loads(capsys.readouterr().out)["checkpoints"][0]


def test_a_later_export_of_the_parent_does_not_replace_the_base(shared, tmp_path):
    base = shutil.copytree(shared / "base", tmp_path / "base")
    with pytest.raises(InputError, match="holds the base of a job's adapters"):
        export(shared / "parent/checkpoint/step-2", base)
    assert_identical(stored(base), stored(shared / "base"))
    export(shared / "parent/checkpoint/step-2", base, overwrite=True)


def test_verify_checks_the_base_where_it_is(shared, capsys):
    status, base = verified(capsys, shared / "run")
    assert (status, base["path"], base["verified"]) == (0, str(shared / "base"), True)
    status, base = verified(capsys, shared / "run", f"--lora.base_path={shared / 'other'}")
    assert status == 1 and "other is not that base" in base["damage"][0]


def test_verify_finds_a_copy_of_the_base_that_is_damaged_or_gone(tmp_path, capsys):
    finish(tmp_path / "first", **LORA | {"steps": 2})
    dump = (tmp_path / "first").rename(tmp_path / "second")
    (copy,) = dump.glob("checkpoint/base-*/step-0")
    status, base = verified(capsys, dump)
    assert (status, base["path"]) == (0, str(copy))
    file = next(copy.glob("*.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    status, base = verified(capsys, dump)
    assert status == 1 and file.name in base["damage"][0]
    shutil.rmtree(copy)
    assert verified(capsys, dump / "checkpoint/step-2")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["seed", "checkpoint"])
def test_a_base_that_could_be_lost_is_copied_once_and_moves_with_the_run(shared, tmp_path, origin):
    parent = shutil.copytree(shared / "parent", tmp_path / "parent")
    case = on(parent / "checkpoint/step-4" if origin == "checkpoint" else None, training__ema_decay=0.5)
    case |= {"lora__targets": "wq,output", "checkpoint__keep_latest_k": 2, "checkpoint__last_save_in_hf": True}
    finish(tmp_path / "first", **case, shard=2, local=6)
    digest = base_of(tmp_path / "first", 4)["digest"]
    assert saved(tmp_path / "first") == [f"base-{digest}", "step-2", "step-4"]
    if origin == "checkpoint":  # one process has loaded these same weights from an export
        assert digest == base_of(shared / "run", 4)["digest"]
        shutil.rmtree(parent / "checkpoint/step-4")
        (parent / "checkpoint/step-2").rename(parent / "checkpoint/step-4")
        assert "step-4 is not that base" in refusal(tmp_path / "first", **case)
    shutil.rmtree(parent)
    dump = (tmp_path / "first").rename(tmp_path / "second")
    expected, rows, merged = tensors_at(dump, 4), curve(dump), stored(dump)
    assert all("lora_" in name for name in expected) and EMA + "output.lora_b" in expected
    assert not merged["output.weight"].equal(merged["tok_embeddings.weight"])

    (hf := tmp_path / "hf").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(dump / "checkpoint/step-4" / name, hf)
    assert_identical(stored(hf), merged)

    shutil.rmtree(dump / "checkpoint/step-4")
    finish(dump, **case, shard=2, local=6)
    assert_identical(tensors_at(dump, 4), expected)
    assert curve(dump) == rows and saved(dump) == [f"base-{digest}", "step-2", "step-4"]


@pytest.mark.slow
def test_other_adapters_are_refused_on_a_resume_and_start_from_the_merged_weights(shared, tmp_path):
    dump = shutil.copytree(shared / "run", tmp_path / "run")
    for key, value in {"rank": 0, "alpha": 2, "targets": "wq"}.items():
        assert f"lora.{key} is" in refusal(dump, **on(shared / "base", steps=6, **{f"lora__{key}": value}))
    parent = shutil.copytree(shared / "parent", tmp_path / "parent")
    assert "has no adapters" in refusal(parent, **on(None, steps=6))
    assert "only finds the base" in refusal(tmp_path / "new", **on(None, lora__base_path=shared / "base"))
    for rank in (0, 3):
        finish(tmp_path / str(rank), **on(dump / "checkpoint/step-4", lora__rank=rank, lr=1e-30, steps=1))
        torch.testing.assert_close(stored(tmp_path / str(rank)), stored(dump), rtol=0, atol=1e-20)


@pytest.mark.slow
def test_a_student_with_adapters_learns_from_a_teacher_that_has_some(shared, tmp_path):
    case = on(shared / "base", lora__targets="w2,output", lr=0.1, metrics__log_freq=1)
    finish(tmp_path / "teacher", **case)
    finish(tmp_path / "student", **case, distillation__teacher=tmp_path / "teacher", distillation__weight=1)
    assert curve(tmp_path / "student", "distillation_loss")[0][0] > 1e-3  # the student starts as the teacher's base
    assert tensors_at(tmp_path / "student", 4)["output.lora_b"].any()


def test_a_student_with_adapters_is_told_how_to_use_a_teacher_whose_base_moved(shared, tmp_path):
    moved, case = (shared / "base").rename(tmp_path / "moved"), on(shared / "other", steps=1)
    try:
        message = refusal(tmp_path / "student", **case, distillation__teacher=shared / "run")
        assert "checkpoint export TEACHER DST --lora.base_path BASE" in message and "Set lora.base_path" not in message
        assert not run(
            ["checkpoint", "export", str(shared / "run"), str(tmp_path / "dst"), f"--lora.base_path={moved}"]
        )
    finally:
        moved.rename(shared / "base")
    finish(tmp_path / "student", **case, distillation__teacher=tmp_path / "dst")


@contextlib.contextmanager
def narrowing(expected, world):
    def checked(job):
        if expected:
            narrow_base(job)
        assert job.model.weights["tok_embeddings.weight"].dtype == (torch.bfloat16 if expected else torch.float32)

    with mock.patch("torchtitan.training.resume.narrow_base", checked):
        yield


@pytest.mark.slow
def test_a_base_that_is_held_in_bfloat16_gives_the_same_bits_and_digest(shared, tmp_path):
    export_checkpoint(single_process_world(), Config(), str(shared / "parent"), str(tmp_path / "base"), "bfloat16")
    case = on(tmp_path / "base", precision="bfloat16", lora__targets=".", metrics__layer_stats_freq=1)
    finish(tmp_path / "wide", functools.partial(narrowing, False), **case)
    finish(tmp_path / "narrow", functools.partial(narrowing, True), **case)
    shutil.rmtree(tmp_path / "narrow/checkpoint/step-4")
    finish(tmp_path / "narrow", functools.partial(narrowing, True), **case)
    assert_identical(tensors_at(tmp_path / "narrow", 4), tensors_at(tmp_path / "wide", 4))
    assert base_of(tmp_path / "narrow", 4) == base_of(tmp_path / "wide", 4)


def test_an_adapter_replaces_only_an_adapter_and_needs_a_run_that_has_one(shared, tmp_path):
    for _ in range(2):
        export(shared / "run", tmp_path / "adapter", adapter=True)
    with pytest.raises(InputError, match="holds an adapter, which would be lost"):
        export(shared / "run", tmp_path / "adapter")
    with pytest.raises(InputError, match="holds an adapter for peft"):
        stored(tmp_path / "adapter")
    with pytest.raises(InputError, match="holds a whole model"):
        export(shared / "run", shared / "other", adapter=True)
    with pytest.raises(InputError, match="is the base that the adapters"):
        export(shared / "run", shared / "base", overwrite=True)
    with pytest.raises(InputError, match="has no adapters"):
        export(shared / "parent", tmp_path / "none", adapter=True)
    longer = load_config(["--model.rope_theta=5e6"])
    with pytest.raises(InputError, match=r"cannot say that model\.rope_theta"):
        export_checkpoint(single_process_world(), longer, str(shared / "run"), str(tmp_path / "x"), None, adapter=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora__targets": "wq,q_proj"}, r"q_proj. matches no linear. This model has layers.N.attention.wq"),
        ({"lora__targets": "tok_embeddings"}, "matches no linear"),
        ({"training__freeze": "lora_"}, "leaves no parameter that trains"),
        ({"model__converters": "float8"}, "model.converters"),
    ],
)
def test_bad_settings_are_refused_by_name(changes, words):
    with pytest.raises(InputError, match=words):
        check_recipe(tiny(**LORA, **changes), 1)
