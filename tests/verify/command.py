"""Runs `torchtitan verify` on a small job of two ranks."""

import json

from tests.helpers import flags
from torchtitan.commands.main import run

JOB = {"tp": 2, "layers": 2, "local": 4, "batch": 4, "seq_len": 64, "model__dim": 64, "model__head_dim": 16}


def verify(capsys, *words, **changes):
    status = run(["verify", "--ranks=2", "--json", *words, *flags(**JOB | changes)])
    result = json.loads(capsys.readouterr().out)
    assert status == (0 if result["ok"] else 1)
    return result
