import json

import pytest
import torch

from benchmarks.kills import stored_tensors
from tests.helpers import ROOT, case_id, rows
from tests.jobs import finish, tensors_at
from torchtitan.checkpoint.digest import shard_digests, weights_digest
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.commands.main import run

SPARSE = {"experts": 4, "model__moe__top_k": 2, "model__moe__bias_update_rate": 0.01}


def digest_of(tensors):
    return weights_digest([shard_digests({name: TensorShard.of(tensor) for name, tensor in tensors.items()})])


def test_it_covers_the_models_tensors_by_name_and_nothing_else():
    first, second = torch.ones(3), torch.arange(3.0)
    model = {"a": first, "layers.0.moe.expert_bias": second}
    rest = {"optimizer.state.a.exp_avg": first, "ema.weights.a": first, "layers.0.moe.expert_counts": first}
    assert digest_of(model | rest) == digest_of(model)
    assert digest_of(model) != digest_of(dict(zip(model, (second, first), strict=True)))
    assert digest_of(model) != digest_of(model | {"layers.0.moe.expert_bias": first})


def test_each_saved_step_has_it_in_its_row_and_its_manifest(calm, capsys):
    expected = {step: digest_of(tensors_at(calm, step)) for step in (2, 4, 6)}
    assert len(set(expected.values())) == 3
    assert {step: row["weights_digest"] for step, row in rows(calm).items() if "weights_digest" in row} == expected
    assert run(["checkpoint", "list", str(calm), "--json"]) == run(["checkpoint", "list", str(calm)]) == 0
    document, *lines = capsys.readouterr().out.splitlines()
    assert {each["step"]: each["weights_digest"] for each in json.loads(document)["checkpoints"]} == expected
    assert [line.split()[-1] for line in lines] == list(expected.values())


LAYOUTS = [
    pytest.param({"replicate": 2, "shard": 2, "ep": 2, **SPARSE}, marks=pytest.mark.slow),
    pytest.param({"shard": 3, "training__enable_cpu_offload": True}, marks=pytest.mark.slow),
    pytest.param({"shard": 2, "tp": 2}, marks=pytest.mark.slow),
    {"pp": 2, "tied": True, **SPARSE},
]


@pytest.mark.parametrize("case", LAYOUTS, ids=case_id)
def test_the_last_save_of_any_layout_prints_the_digest_that_one_process_finds(case, tmp_path):
    log = finish(tmp_path, checkpoint__enable=None, checkpoint__interval=None, steps=1, **case)
    expected = digest_of(stored_tensors(tmp_path / "checkpoint" / "last-1" / "step-1"))
    assert rows(tmp_path)[1]["weights_digest"] == expected
    assert f"The digest of the weights after step 1 is {expected}." in log


def test_a_stored_digest_is_still_that_of_its_weights():
    folder = ROOT / "tests" / "stored" / "v3-digest" / "run" / "checkpoint" / "step-2"
    assert json.loads((folder / "manifest.json").read_text())["weights_digest"] == digest_of(stored_tensors(folder))
