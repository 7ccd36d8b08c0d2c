"""Scores downstream tasks during training. Rank 0 alone fetches their data and runs lm-eval; all ranks score."""

from dataclasses import dataclass

from torchtitan.config.schema import Config
from torchtitan.errors import RunError
from torchtitan.evaluation.tasks.encoding import LikelihoodRequests, RequestEncoder
from torchtitan.evaluation.tasks.likelihood import Likelihoods
from torchtitan.evaluation.tasks.selection import TaskSelection
from torchtitan.evaluation.tasks.suite import Suite, open_suites
from torchtitan.log import logger
from torchtitan.parallel.forward_only import Scorer
from torchtitan.progress import task
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class TaskEvaluator:
    suites: list[Suite]  # on rank 0
    requests: LikelihoodRequests
    likelihoods: Likelihoods
    world: World

    def run(self, scorer: Scorer, step: int) -> dict[str, float]:
        """Returns the scores by `tasks/<task>/<metric>`, and changes nothing that training reads.

        All ranks call this together.
        """
        figures: dict[str, float] = {}
        with task("scoring the tasks"):
            answers = iter(self.requests.answers(self.likelihoods.score(scorer)))
            for suite in self.suites:
                try:
                    scores = suite.scores([next(answers) for _ in suite.requests])
                except RunError as error:  # as when a young model's perplexity overflows, which is no reason to stop
                    logger.warning(f"note: {error}")
                    continue
                for name, row in scores.items():
                    logger.info(f"task step: {step:2}  {name}  " + "  ".join(f"{k}: {x:.5g}" for k, x in row.items()))
                    figures |= {f"tasks/{name}/{metric}": value for metric, value in row.items()}
            return self.world.broadcast(figures)


def read_tasks(config: Config, tokenizer: Tokenizer) -> tuple[list[Suite], LikelihoodRequests]:
    selection = TaskSelection.of(config.validation)
    suites = open_suites(selection, generation=False)
    return suites, LikelihoodRequests(
        [request for suite in suites for request in suite.requests], _encoder(config, tokenizer)
    )


def open_tasks(recipe: Recipe, tokenizer: Tokenizer, meshes: Meshes, world: World) -> TaskEvaluator | None:
    """Prepares `validation.tasks`, or returns None if there are none. All ranks call this together."""
    if not (recipe.config.validation.enable and recipe.config.validation.tasks):
        return None
    encoder = _encoder(recipe.config, tokenizer)
    with task("opening the tasks"):
        with world.raise_on_all_ranks():
            suites, requests = (
                ([], LikelihoodRequests([], encoder)) if world.rank else read_tasks(recipe.config, tokenizer)
            )
        likelihoods = Likelihoods.distribute(requests.take_continuations(), recipe, encoder.seq_len, meshes, world)
    return TaskEvaluator(suites, requests, likelihoods, world)


def _encoder(config: Config, tokenizer: Tokenizer) -> RequestEncoder:
    return RequestEncoder(tokenizer, config.validation.seq_len or config.training.seq_len, "validation.seq_len")
