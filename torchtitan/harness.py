"""lm-evaluation-harness's back end `torchtitan`. Importing this module registers it.

Once torchtitan is installed, `harness.pth` does so for the `lm_eval` command. In a checkout that is not installed,
`python -m torchtitan.harness` is that command.
"""

import atexit
import contextlib
import functools
import hashlib
import sys
from collections.abc import Sequence
from typing import Any

# lm-eval registers its own back ends only if it finds no other there first.
import lm_eval.models  # noqa: F401
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from torchtitan.config.loading import load_config
from torchtitan.config.schema import CommConfig
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.launch import TASK_KEYS, note_idle_flags, rank_count
from torchtitan.log import start_logging
from torchtitan.runtime.machine import detect_device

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
        from torchtitan.evaluation.tasks.checkpoint_scores import TaskModel

        super().__init__()
        if checkpoint is None:
            raise InputError("Give --model_args checkpoint=PATH: a step-N folder, a Hugging Face folder or a hub id.")
        if device not in _DEVICES:
            raise InputError(f"--device {shown(device)} should be cpu or cuda. CUDA_VISIBLE_DEVICES chooses the GPUs.")
        # 1 is lm-eval's default, so it says nothing of what the user wants.
        rows = max_batch_size if str(batch_size).startswith(("auto", "None")) or str(batch_size) == "1" else batch_size
        given = {"job.device": _DEVICES[device], "validation.seq_len": max_length, "validation.local_batch_size": rows}
        flags = [f"--{name}={value}" for name, value in (given | keys).items() if value is not None]
        config = load_config(flags, rank_count(None, 1), detect_device)
        note_idle_flags(flags, (*TASK_KEYS, "validation.seq_len", "data.chat_"), "lm_eval")
        self._ranks = _world(config.job.device, config.comm)
        self._model = TaskModel(self._ranks, config, str(checkpoint), "max_length")

    def loglikelihood(self, requests: Sequence[Any]) -> list[Any]:
        return self._model.answer(requests)

    loglikelihood_rolling = generate_until = loglikelihood  # each request says which kind it is

    @functools.cached_property
    def _chat(self) -> Any:
        """The chat encoder. Only `--apply_chat_template` makes lm-eval reach it, and then before any request."""
        return self._model.use_chat_template()

    @property
    def tokenizer_name(self) -> str:
        """The name that lm-eval puts in the key under which it caches rendered prompts."""
        return str(self._chat.fingerprint)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        from torchtitan.tokenizer.chat.templates import DEFAULT

        if chat_template not in (False, True, DEFAULT):
            raise InputError(
                f"--apply_chat_template {shown(chat_template)} takes no name here. For another template than the "
                "tokenizer's default, add data.chat_template=FILE to --model_args."
            )
        return self._chat.sources[DEFAULT] if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        from torchtitan.evaluation.tasks.encoding import task_text

        return task_text(self._chat, chat_history, add_generation_prompt)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Copies rank 0's `--use_cache` entries to every rank's own cache, so that all ask for the same answers."""
        super().set_cache_hook(cache_hook)
        cache, world = cache_hook.dbdict, self._ranks
        if cache is None or world.agree(hashlib.sha256("".join(sorted(cache)).encode()).hexdigest()):
            return
        answers = world.broadcast(None if world.rank else dict(cache.items()))
        own = set(cache)
        for key in own - answers.keys():
            cache.pop(key, None)
        cache.update({key: answer for key, answer in answers.items() if key not in own})
        cache.commit()


@functools.cache
def _world(device: str, comm: CommConfig) -> Any:
    """Joins the ranks once, since lm-eval never closes a model and one process may score several."""
    import torch.distributed as dist

    from torchtitan.runtime.world import join_world

    world = _open_for_good.enter_context(join_world(device, comm))
    start_logging(world.rank, sys.stderr)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return world


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
