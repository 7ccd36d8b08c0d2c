"""Goodput, intervals and spares, against simulations and brute force, and as `plan` prints them."""

import json
import random

import pytest
import torch

from tests.helpers import ROOT, assert_refused, flags, tiny, torchtitan
from torchtitan.commands.main import run
from torchtitan.formula.device import ACCELERATORS
from torchtitan.planning.estimate import estimate
from torchtitan.planning.failures import COVERAGE, node_loss, spares_for
from torchtitan.planning.goodput import SaveCosts, best_schedule, goodput

H100 = ACCELERATORS["h100"]
LLAMA_8B, LLAMA_70B = (f"--job.config_file={ROOT / 'train_configs' / f'llama3_{size}.toml'}" for size in ("8b", "70b"))


def simulated(costs, work, rate, failures=20_000):
    """After each failure: a restart, then work and saves in turn. What the last finished save holds is kept."""
    generator, kept, elapsed = random.Random(0), 0, 0
    for _ in range(failures):
        lifetime, clock = generator.expovariate(rate), costs.restart
        while (clock := clock + work + costs.pause) + costs.background < lifetime:
            kept += work
        elapsed += lifetime
    return kept / elapsed


@pytest.mark.parametrize(
    ("costs", "work"),
    [(SaveCosts(1, 0, 0), 20), (SaveCosts(10, 0, 30), 50), (SaveCosts(0.5, 8, 15), 10), (SaveCosts(20, 40, 5), 150)],
)
def test_the_formula_gives_the_goodput_of_a_simulated_job(costs, work):
    assert goodput(costs, work, 0.01) == pytest.approx(simulated(costs, work, 0.01), abs=0.01)


@pytest.mark.parametrize("rate", [0, 1e-320, 1e-7, 1e-5, 1e-3, 0.02, 0.3, 1e4])
def test_no_other_interval_is_better(rate):
    generator = random.Random(0)
    for _ in range(20):
        pause, background, restart, step = (10 ** generator.uniform(-2, 2) for _ in range(4))
        costs = SaveCosts(pause, background, restart)
        allowed = [interval for interval in range(1, 2000) if interval * step >= background] + [2000]
        best = best_schedule(costs, step, 2000, rate)
        assert best.interval in allowed
        assert best.goodput == pytest.approx(max(goodput(costs, each * step, rate) for each in allowed), abs=1e-3)


@pytest.mark.parametrize("in_repair", [0.005, 0.02, 1, 3.85, 499, 501, 8000])
def test_the_spares_are_the_fewest_that_cover_the_nodes_in_repair(in_repair):
    def covered(spares):  # the Poisson distribution's CDF
        return torch.special.gammaincc(*torch.tensor([spares + 1, in_repair], dtype=torch.float64))

    spares = spares_for(in_repair)
    assert covered(spares - 1 - (in_repair > 500)) < COVERAGE <= covered(spares)


@pytest.mark.parametrize(
    ("ranks", "job", "left"), [(512, {"batch": 512}, 63), (24, {"batch": 48}, 2), (16, {"tp": 2, "cp": 8}, 0)]
)
def test_a_lost_node_leaves_the_most_nodes_that_keep_the_batch(ranks, job, left):
    loss = node_loss(flags(local=1, seq_len=64, **job), ranks, H100, 0.47)
    assert (loss.nodes, loss.nodes_after_loss, loss.fits_after_loss) == (ranks // 8, left, left > 0)


def printed(capsys, ranks, *words):
    assert run(["plan", "--top=1", "--device=H100", f"--ranks={ranks}", *words]) == 0
    return capsys.readouterr().out


def test_a_failure_rate_only_adds_to_the_output(capsys):
    plain, with_rate = (printed(capsys, 64, LLAMA_8B, *words) for words in ([], ["--failure-rate=0.47"]))
    before, table, after = with_rate.rsplit("\n\n", 2)
    assert f"{before}\n\n{after}" == plain and table.startswith("Estimates for layout 1")
    assert [line.split()[0] for line in table.splitlines()[3:6]] == ["64", "512", "16,384"]
    assert "falls to 7 at this batch, where 42.9% of the sequences that it runs are blank" in table
    assert "With 1 spare," in table

    plain, with_rate = (
        json.loads(printed(capsys, 64, LLAMA_8B, "--json", *words)) for words in ([], ["--failure-rate=0.47"])
    )
    rows = with_rate.pop("failures")["estimates"]
    assert with_rate == plain
    job = {"device", "ranks", "global_batch_size", "seq_len", "steps"}
    assert set(plain) == {"format_version", *job, "layouts", "ranks_needed", "notes"}
    assert rows[-1]["failures_per_day"] == pytest.approx(419 / 54, rel=0.01)  # Llama 3's
    for kind in ("from_memory", "from_disk"):
        assert 1 > rows[0][kind]["goodput"] > rows[1][kind]["goodput"] > rows[2][kind]["goodput"] > 0.9
    for memory, disk in ((row["from_memory"], row["from_disk"]) for row in rows):
        assert memory["goodput"] > disk["goodput"]
        assert memory["snapshot_interval"] < disk["checkpoint_interval"] < memory["checkpoint_interval"]


@pytest.mark.parametrize(
    ("ranks", "job", "batch", "rate", "phrases"),
    [
        (8, LLAMA_8B, 48, 0, ["The job has one node"]),
        (24, LLAMA_8B, 48, 0.47, ["falls to 2 at this batch.", "Even with none"]),
        (16, LLAMA_70B, 1, 1e6, [" 0.00%", "the job stops"]),
        (16, LLAMA_70B, 48, 0.47, ["at this batch, where it does not fit in memory"]),
    ],
    ids=["one node", "none idle", "no layout", "no room"],
)
def test_it_says_what_losing_a_node_does(capsys, ranks, job, batch, rate, phrases):
    output = printed(capsys, ranks, job, f"--training.global_batch_size={batch}", f"--failure-rate={rate}")
    assert all(phrase in output for phrase in phrases), output


def test_with_no_layout_there_is_no_estimate(capsys):
    document = json.loads(printed(capsys, 1, LLAMA_8B, "--json", "--failure-rate=1"))
    assert (document["layouts"], document["failures"]) == ([], None)


@pytest.mark.parametrize("rate", ["-1", "nan", "inf", "1e7", "often", ""])
def test_a_bad_rate_is_refused(rate):
    result = torchtitan("plan", "--ranks=8", "--device=h100", f"--failure-rate={rate}")
    assert_refused(result, "--failure-rate", "such as 0.47")


def test_estimate_counts_the_snapshots_apart_from_the_device_s_memory():
    off, on = (
        estimate(tiny(layers=1, batch=32, local=1, fault_tolerance__enable=on), 32, H100) for on in (False, True)
    )
    assert "snapshots" not in str(off) and "with 8 ranks on each:\n  snapshots" in str(on)
    assert on.document() | {"snapshot_bytes_per_node": 0} == off.document()
    # Two generations of two nodes' shares, of four. So small a model does not shard evenly.
    whole = 12 * on.recipe.cost.parameters
    assert whole <= on.document()["snapshot_bytes_per_node"] < 2 * whole
