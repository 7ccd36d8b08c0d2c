"""Collects the compiler's plots of time against memory, for `visualize_memory_budget_pareto`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.observe.profiling.compat import plotting_memory_budgets
from torchtitan.observe.record import PARETO_PLOTS
from torchtitan.runtime.world import World

_KEY = "activation_checkpoint.visualize_memory_budget_pareto"


@contextlib.contextmanager
def pareto_plots(config: Config, world: World) -> Iterator[dict[str, str]]:
    """Wraps the compilation on all ranks. Afterwards, rank 0's result has each plot by its path in the dump folder."""
    plots: dict[str, str] = {}
    settings = config.activation_checkpoint
    if settings.mode != "memory_budget" or not settings.visualize_memory_budget_pareto:
        yield plots
        return
    with world.raise_on_all_ranks():
        if world.rank == 0:
            _draw_without_a_window()
    if world.rank:
        yield plots
        return
    with tempfile.TemporaryDirectory() as drafts:
        with plotting_memory_budgets(drafts):
            yield plots
        plots |= {f"{PARETO_PLOTS}/{plot.name}": plot.read_text() for plot in sorted(Path(drafts).iterdir())}
    if not plots:
        logger.warning(f"note: {_KEY}: no effect, since the compiler meets this budget with no search.")


def _draw_without_a_window() -> None:
    try:
        import matplotlib
    except ImportError:
        raise InputError(f"{_KEY} needs the report extra. Run `pip install matplotlib`.") from None
    matplotlib.use("svg")  # the compiler also shows its plot, and would wait for the window to be closed
