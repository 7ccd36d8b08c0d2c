"""The training loop: it says when things happen, and the step says how."""

from torchtitan.training.job import Job
from torchtitan.training.metrics import Metrics
from torchtitan.training.supervisor import Supervisor


def run_steps(job: Job, metrics: Metrics, supervisor: Supervisor) -> bool:
    """Trains until the job ends or stops. Returns whether it is to go on with other nodes."""
    for step in supervisor.steps():
        with supervisor.next_batch(step) as batch:
            result = job.step(batch)
        due = supervisor.agree(step)
        if due.report:
            report = metrics.measure(result, due.peaks)
            if due.validation:
                report = metrics.validate(report)
            try:
                if due.save:
                    report = supervisor.with_digest(report)
                    supervisor.save(report, due)
            finally:  # a save that fails must not lose the step's row
                metrics.record(report)
        if due.snapshot:
            supervisor.snapshot(step)
        if due.end:
            supervisor.finish(step, due)
            return due.regroup
    return False
