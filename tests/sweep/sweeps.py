"""Writes tiny sweeps, and runs the command on them."""

import json

import tomli_w

from tests.helpers import TINY
from torchtitan.commands.main import run
from torchtitan.config.keys import nest
from torchtitan.observe.sweep_record import (
    RESULT,
    SWEEP,
    TRIALS,
    SweepInfo,
    TrialInfo,
    TrialResult,
    read_sweep,
    write_stored,
)

SMALL = {key: value for key, value in TINY.items() if key != "debug.seed"} | {
    "model.n_layers": 1,
    "training.seq_len": 8,
    "training.local_batch_size": 2,
    "training.global_batch_size": 2,
    "lr_scheduler.warmup_steps": 1,
    "validation.enable": True,
    "validation.dataset": "synthetic",
    "validation.steps": 2,
}
RATES = {"optimizer.lr": [1e-3, 1e-2]}


def write_sweep(folder, grid=None, variants=None, **changes):
    """Writes `sweep.toml`, whose trials go in `out`. A change is `section__key`, and None removes the key."""
    settings = SMALL | {"job.dump_folder": str(folder / "out")}
    settings |= {name.replace("__", "."): value for name, value in changes.items()}
    table = {name: value for name, value in (("grid", grid), ("variants", variants)) if value is not None}
    document = nest({key: value for key, value in settings.items() if value is not None}) | {"sweep": table}
    folder.mkdir(exist_ok=True)
    (folder / "sweep.toml").write_text(tomli_w.dumps(document))
    return f"--job.config_file={folder / 'sweep.toml'}"


def swept(capsys, *words, status=0):
    capsys.readouterr()
    found = run(["sweep", "--json", *words])
    output = capsys.readouterr()
    assert found == status, output.err
    return json.loads(output.out)


def refusal(capsys, *words):
    assert run(["sweep", *words]) == 2
    return capsys.readouterr().err


def stored_sweep(folder, losses):
    """Stores results for pairs of settings and a loss, which is None if diverged, and `...` if unfinished."""
    sizes = dict.fromkeys(
        ("active_parameters", "embedding_parameters", "head_parameters", "steps", "tokens", "flops"), 1
    )
    infos = []
    for index, (settings, loss) in enumerate(losses):
        parameters = settings.get("model.dim", 1) ** 2
        infos.append(TrialInfo(index=index, name=f"t{index}", settings=settings, parameters=parameters, **sizes))
        if loss is not ...:
            result = TrialResult(
                loss=loss, loss_kind="held_out", held_out=str(settings.get("training.seq_len")), step=1
            )
            write_stored(folder / TRIALS / f"t{index}" / RESULT, result)
    write_stored(folder / SWEEP, SweepInfo(checked="", trials=infos))
    return read_sweep(folder)
