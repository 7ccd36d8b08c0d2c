"""Small teachers, and the keys of a job that distils from one."""

from tests.helpers import tiny
from torchtitan.training.seed_checkpoint import write_seed_checkpoint

TEACHER = {"model__dim": 48, "layers": 3, "model__vocab_size": 120, "seed": 11}
STUDENT = {"layers": 2, "batch": 4, "local": 4, "steps": 4, "metrics__log_freq": 1}


def teacher_in(folder, **changes):
    """Writes a checkpoint with random weights, and returns its folder."""
    write_seed_checkpoint(tiny(**TEACHER | changes, dump=folder))
    return folder / "checkpoint" / "step-0"


def taught_by(teacher, **changes):
    return STUDENT | {"distillation__teacher": teacher, "distillation__temperature": 2} | changes
