"""For `activation_checkpoint.visualize_memory_budget_pareto`: the compiler's plot of time against memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.observe.outputs import Output, write_whole
from torchtitan.observe.profiling.compat import plotting_memory_budgets
from torchtitan.runtime.log import logger
from torchtitan.runtime.world import World
from torchtitan.text_files import user_path

_KEY = "activation_checkpoint.visualize_memory_budget_pareto"


@contextlib.contextmanager
def pareto_plots(config: Config, world: World) -> Iterator[None]:
    """Around the compilation, on all ranks. Only rank 0 draws."""
    settings = config.activation_checkpoint
    if settings.mode != "memory_budget" or not settings.visualize_memory_budget_pareto:
        yield
        return
    with world.raise_on_all_ranks():
        if world.rank == 0:
            _draw_without_a_window()
    if world.rank:
        yield
        return
    folder = user_path(config.job.dump_folder) / "memory_budget_pareto"
    # Not straight into the dump folder, where a full disk would fail the compilation.
    with tempfile.TemporaryDirectory() as drafts:
        with plotting_memory_budgets(drafts):
            yield
        plots = sorted(Path(drafts).iterdir())
        with Output(f"the plots in {folder}").writing():
            for plot in plots:
                write_whole(folder / plot.name, plot.read_bytes())
                logger.info(f"Wrote {folder / plot.name}.")
    if not plots:
        logger.warning(f"note: {_KEY}: no effect, since the compiler meets this budget with no search.")


def _draw_without_a_window() -> None:
    try:
        import matplotlib
    except ImportError:
        raise InputError(f"{_KEY} needs the report extra. Run `pip install matplotlib`.") from None
    matplotlib.use("svg")  # the compiler also shows its plot, and would wait for the window to be closed
