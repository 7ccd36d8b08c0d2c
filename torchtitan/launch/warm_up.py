"""The launcher's fork server imports this module, which does once what every rank would otherwise do again.

Nothing here may start CUDA, compute with PyTorch or leave a thread behind, since none of those survives a fork.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
from collections.abc import Sequence

from torchtitan.runtime.environment import WARM_UP_FLAGS
from torchtitan.runtime.processes import die_with_parent, handled_stop_signals


def _warm_up() -> None:
    die_with_parent()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else a library that asks for a GPU spoils CUDA for every fork
    for number in handled_stop_signals():  # a scheduler signals every process of a job
        # Ranks that inherited SIG_IGN for a hang-up would think that they run under `nohup`.
        signal.signal(number, (lambda *_: None) if number == signal.SIGHUP else signal.SIG_IGN)
    # The slow imports come only now, so that a signal during them prints no traceback.
    from torchtitan.launch.ranks import PRELOAD

    for module in (*PRELOAD, "torchtitan.train", "torchtitan.training.run", "torchtitan.training.rescue"):
        importlib.import_module(module)
    if WARM_UP_FLAGS in os.environ:
        with contextlib.suppress(Exception):  # each rank will meet the same error, and can report it
            _load_for_job(json.loads(os.environ[WARM_UP_FLAGS]))
    gc.collect()
    gc.freeze()  # a collection in a rank would touch, and so copy, every page


def _load_for_job(flags: Sequence[str]) -> None:
    """Loads the plugins, the tokenizer and the compiler of a job with snapshots.

    In any other job, a plugin may read `RANK` or start CUDA as it is imported.
    """
    import torch

    from torchtitan.config.loading import load_config
    from torchtitan.config.plugins import import_plugins
    from torchtitan.parallel.compat import load_compiler
    from torchtitan.tokenizer.loading import keep_tokenizer

    config = load_config(flags)
    import_plugins(config.job.plugins)
    keep_tokenizer(config.model.tokenizer_path)
    may_use_cuda = config.job.device != "cpu" and torch.backends.cuda.is_built()
    if config.compile.is_on or (config.compile.enable == "auto" and may_use_cuda):
        load_compiler(on_cpu=config.job.device == "cpu")


_warm_up()
