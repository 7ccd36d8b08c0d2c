"""Estimates and plans a small job with the widths of Llama 3 8B."""

import functools
import json

from tests.helpers import flags, ranks_of
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.formula.device import ACCELERATORS
from torchtitan.planning.estimate import estimate

H100 = ACCELERATORS["h100"]
# The widths of Llama 3 8B, with few layers and a short vocabulary, since a dry run's time grows with both.
JOB = {
    "model.flavor": "8B",
    "model.n_layers": 4,
    "model.vocab_size": 32000,
    "training.seq_len": 4096,
    "training.local_batch_size": 1,
    "activation_checkpoint.mode": "none",
    "compile.enable": False,
}


def job(**case):
    return load_config(flags(JOB, **case))


@functools.cache
def estimated(**case):
    return estimate(job(**case), ranks_of(case), H100)


def planned(capsys, ranks, *words, device="h100"):
    assert run(["plan", "--json", f"--ranks={ranks}", f"--device={device}", *words]) == 0
    return json.loads(capsys.readouterr().out)
