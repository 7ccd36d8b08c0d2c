"""`torchtitan verify --bitwise`."""

import pytest

from tests.helpers import flags, tiny
from tests.verify.command import verify
from torchtitan.commands.main import run
from torchtitan.launch.ranks import run_ranks
from torchtitan.verify.bits import Item, compare_bits, trace_bits
from torchtitan.verify.trial import smallest_layout

SPARSE = {"experts": 4, "model__moe__top_k": 2, "model__moe__bias_update_rate": 0.01}


def test_the_reference_keeps_what_decides_the_bits_and_nothing_else():
    kept = {"tp": 2, "cp": 2, "rotate": "alltoall", "whole_logits": True, "split_mlp": "0", "compile__enable": True}
    config = tiny(**kept, pp=2, replicate=2, shard=2, ep=2, recompute="full", training__enable_cpu_offload=True)
    assert smallest_layout(config).model_dump() == tiny(**kept, recompute="none").model_dump()


def test_an_error_of_one_rounding_is_caught(capsys):
    result = verify(capsys, "--bitwise", "--plant-error=1.2e-7", tp=1)
    assert not result["ok"] and result["worst"][0] == {"name": result["first_mismatch"], "step": 1, "measure": "bits"}
    assert 0 < result["max_tensor_error"] < 1e-6 and not any(result["limits"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        (2, {"tp": 1, "pp": 2, "tied": True, "dropout": 0.1, "precision": "bfloat16", "optimizer__name": "Muon"}),
        (2, {"tp": 1, "ep": 2, **SPARSE}),
        (4, {"tp": 2, "data__chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}),
    ],
)
def test_a_layout_has_its_references_bits(ranks, case, capsys):
    result = verify(capsys, "--bitwise", f"--ranks={ranks}", **case)
    assert result["ok"] and result["first_mismatch"] is None, result
    assert result["max_loss_error"] == result["max_grad_error"] == 0


@pytest.mark.slow
def test_without_the_mode_the_bits_differ_and_so_does_one_replicas_moment():
    job = {"layers": 1, "steps": 2}
    reference = run_ranks(1, "cpu", trace_bits, tiny(**job))
    ordinary = compare_bits(reference, run_ranks(2, "cpu", trace_bits, tiny(**job, shard=2)))
    assert not ordinary.ok and ordinary.differing[0].step == 1 and ordinary.errors.max_grad_error < 1e-5

    (rank,), moment = reference, Item("optimizer.state.norm.weight.exp_avg", None)
    wrong = rank._replace(digests=[(item, box, digest + (item == moment)) for item, box, digest in rank.digests])
    assert compare_bits(reference, [rank, rank]).ok
    assert compare_bits(reference, [rank, wrong]).differing == [moment]
    assert not compare_bits(reference, [rank._replace(digests=rank.digests[:-1])]).ok


def test_it_contradicts_a_flag_that_turns_the_mode_off(capsys):
    assert run(["verify", "--bitwise", "--ranks=1", *flags(training__bitwise=False)]) == 2
    assert "contradicts" in capsys.readouterr().err
