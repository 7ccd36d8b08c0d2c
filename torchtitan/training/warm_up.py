"""Imported by the process from which a recovering job's ranks are forked, so that no attempt does this again.

Nothing here may start CUDA, compute with PyTorch or leave a thread behind, since none of those survives a fork.
"""

import contextlib
import gc
import importlib

from torchtitan.config.loading import load_config
from torchtitan.config.plugins import import_plugins
from torchtitan.launch.fork_server import become_template
from torchtitan.tokenizer.loading import keep_tokenizer

_ALWAYS = ("torch._dynamo", "torch.distributed.pipelining", "torchtitan.train", "torchtitan.training.run")


def _warm_up() -> None:
    flags = become_template()
    for module in _ALWAYS:
        importlib.import_module(module)
    import torch

    from torchtitan.parallel.compat import load_compiler

    with contextlib.suppress(Exception):  # each rank will meet the same error, and can report it
        config = load_config(flags)
        import_plugins(config.job.plugins)
        keep_tokenizer(config.model.tokenizer_path)
        may_use_cuda = config.job.device != "cpu" and torch.backends.cuda.is_built()
        if config.compile.is_on or (config.compile.enable == "auto" and may_use_cuda):
            load_compiler(on_cpu=config.job.device == "cpu")
    gc.collect()
    gc.freeze()  # a collection in a rank would touch, and so copy, every page


_warm_up()
