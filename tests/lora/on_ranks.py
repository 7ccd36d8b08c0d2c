"""What the ranks of the comparisons with `peft` run. It is apart, so that they import no `transformers`."""

from tests.checkpoint.foreign_models import SIZELESS
from tests.helpers import flags
from torchtitan.checkpoint.interop.conversion import export_checkpoint
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.training.resume import resume_job
from torchtitan.training.run import train
from torchtitan.training.start import find_start
from torchtitan.verify.trace import trace_job

BATCH, LENGTH = 4, 24


def job(home, targets, **changes):
    data = {"dataset": None, "data": home / "tokens.npy", "data__shuffle": False, "batch": BATCH, "local": BATCH}
    lora = {"lora__rank": 3, "lora__alpha": 5, "lora__targets": targets, "lr_scheduler__warmup_steps": 0}
    if (home / "sparse").exists():
        lora |= {"model__moe__aux_loss_weight": 0, "model__moe__bias_update_rate": 0}
    return load_config(flags(SIZELESS, **data | lora | {"seq_len": LENGTH, "steps": 1} | changes))


def train_and_export(world, home, targets):
    start = {"checkpoint__initial_load_path": home / "model", "checkpoint__enable": True}
    train(world, job(home, targets, **start, dump=home / "run", steps=2, lr=0.02, lr_scheduler__min_lr_factor=1))
    for name in ("merged", "adapter"):
        export_checkpoint(world, Config(), str(home / "run"), str(home / name), None, adapter=name == "adapter")


def first_steps(world, configs):
    return [trace_job(resume_job(config, find_start(config, world), world)[0]) for config in configs]
