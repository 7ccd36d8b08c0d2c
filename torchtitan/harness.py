"""lm-evaluation-harness's back end `torchtitan`. Importing this module registers it.

Once torchtitan is installed, `harness.pth` does so for the `lm_eval` command. In a checkout that is not installed,
`python -m torchtitan.harness` is that command.
"""

import atexit
import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

# lm-eval registers its own back ends only if it finds no other there first.
import lm_eval.models  # noqa: F401
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from torchtitan.config.loading import load_config
from torchtitan.config.schema import Comm
from torchtitan.errors import InputError, shown
from torchtitan.inference.launch import TASK_KEYS, note_idle_flags, rank_count
from torchtitan.runtime.log import start_logging
from torchtitan.runtime.machine import device_at_hand

# `cuda:0` is what lm-eval passes when it is told nothing. Each rank takes the GPU of its own number.
_DEVICES = {None: None, "cuda:0": None, "cuda": "cuda", "cpu": "cpu"}
_open_for_good = contextlib.ExitStack()


@register_model("torchtitan")
class TorchtitanLM(LM):
    """`--model_args` are `checkpoint`, `max_length`, and any `section.key` that `torchtitan eval --tasks` takes.

    Under torchrun every rank runs lm-eval, and the layout divides the work.
    """

    def __init__(
        self,
        checkpoint: str | None = None,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **keys: object,
    ) -> None:
        from torchtitan.inference.tasks import TaskModel

        super().__init__()
        if checkpoint is None:
            raise InputError("Give --model_args checkpoint=PATH: a step-N folder, a Hugging Face folder or a hub id.")
        if device not in _DEVICES:
            raise InputError(f"--device {shown(device)} should be cpu or cuda. CUDA_VISIBLE_DEVICES chooses the GPUs.")
        # 1 is lm-eval's default, so it says nothing of what the user wants.
        rows = max_batch_size if str(batch_size).startswith(("auto", "None")) or str(batch_size) == "1" else batch_size
        given = {"job.device": _DEVICES[device], "validation.seq_len": max_length, "validation.local_batch_size": rows}
        flags = [f"--{name}={value}" for name, value in (given | keys).items() if value is not None]
        config = load_config(flags, rank_count(None, 1), device_at_hand)
        note_idle_flags(flags, (*TASK_KEYS, "validation.seq_len"), "lm_eval")
        self._model = TaskModel(_world(config.job.device, config.comm), config, str(checkpoint), "max_length")

    def loglikelihood(self, requests: Sequence[Any]) -> list[Any]:
        return self._model.answer(requests)

    loglikelihood_rolling = generate_until = loglikelihood  # each request says which kind it is


@functools.cache
def _world(device: str, comm: Comm) -> Any:
    """lm-eval never closes a model, and one process may score several."""
    import torch.distributed as dist

    from torchtitan.runtime.world import join_world

    world = _open_for_good.enter_context(join_world(device, comm))
    start_logging(world.rank, sys.stderr)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return world


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
