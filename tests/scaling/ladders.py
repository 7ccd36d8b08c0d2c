"""Runs that follow a known law, as a table or as a sweep's folder."""

import itertools
import json

import numpy as np

from torchtitan.commands.main import run
from torchtitan.observe.sweep_record import RESULT, SWEEP, TRIALS, SweepInfo, TrialInfo, TrialResult, write_stored
from torchtitan.scaling.law import Law

LAW = Law(E=1.7, A=400, alpha=0.34, B=1500, beta=0.36)
SIZES, RATIOS = (2_000_000, 8_000_000, 32_000_000, 128_000_000), (5, 20, 80)


def grid(sizes=SIZES, ratios=RATIOS, law=LAW, noise=0.0, seed=0):
    return following([(size, size * ratio) for size, ratio in itertools.product(sizes, ratios)], law, noise, seed)


def following(pairs, law=LAW, noise=0.0, seed=0):
    generator = np.random.default_rng(seed)
    return [(size, tokens, float(law.loss(size, tokens) * generator.lognormal(0, noise))) for size, tokens in pairs]


def save_table(path, rows, header="parameters,tokens,loss"):
    path.write_text("".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)]))
    return path


def trial(size, tokens, loss, flops_per_token=None, settings=None, finished=True, **result):
    info = {"parameters": size, "active_parameters": size, "embedding_parameters": 0, "head_parameters": 0, "steps": 1}
    info |= {"tokens": tokens, "flops": (flops_per_token or 6 * size) * tokens, "settings": settings or {}}
    result = {"loss": loss, "loss_kind": "held_out", "held_out": "one", "step": 1} | result
    return info, TrialResult(**result) if finished else None


def save_sweep(folder, trials, epoch_tokens=None):
    infos = [TrialInfo(index=index, name=f"trial-{index}", **info) for index, (info, _) in enumerate(trials)]
    write_stored(folder / SWEEP, SweepInfo(checked="", trials=infos))
    for info, (_, result) in zip(infos, trials, strict=True):
        if result:
            write_stored(folder / TRIALS / info.name / RESULT, result)
        if epoch_tokens:
            row = {"step": 1, "data/text/epochs": info.tokens / epoch_tokens}
            (folder / TRIALS / info.name / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    return folder


def fitted(capsys, source, *words):
    assert run(["fit", str(source), "--json", *words]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def refusal(capsys, source, *words):
    assert run(["fit", str(source), *words]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("error:") == 1
    return printed.err
