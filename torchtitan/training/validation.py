"""Opens a training job's held-out sets, and scores them when they are due."""

from dataclasses import dataclass

from torchtitan.data.held_out import HeldOut
from torchtitan.data.migrate import spec_in_run
from torchtitan.data.spec import validation_sources
from torchtitan.errors import InputError, RunError, shown
from torchtitan.evaluation.held_out import HeldOutSets, Score, open_on_all_ranks
from torchtitan.parallel.forward_only import Scorer
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.training.feed import Feed


@dataclass(frozen=True)
class Validation:
    recipe: Recipe
    scorer: Scorer
    held_out: HeldOutSets | None  # None if validation is off

    @property
    def sets(self) -> list[HeldOut]:
        return list(self.held_out.sets.values()) if self.held_out else []

    def due(self, step: int) -> bool:
        config = self.recipe.config
        return self.held_out is not None and (step % config.validation.freq == 0 or step == config.training.steps)

    def changed_data(self, world: World) -> RunError | None:
        """Returns the error if held-out files have changed, and otherwise None.

        All ranks call this together before `run`, in which one rank's failure would leave the others waiting.
        """
        try:
            with world.raise_on_all_ranks():
                for corpus in filter(None, (each.corpus for each in self.sets)):
                    corpus.check_unchanged(self.recipe.config.data.document_masking or corpus.holds_conversations)
        except RunError as error:
            return error
        return None

    def run(self) -> Score:
        """Scores all sets, and changes nothing that training reads. All ranks call this together, between steps."""
        assert self.held_out is not None
        return self.held_out.score(self.scorer, self.recipe.config)


def open_validation(recipe: Recipe, tokenizer: Tokenizer, world: World, feed: Feed) -> HeldOutSets | None:
    config, settings = recipe.config, recipe.config.validation
    if not settings.enable:
        return None
    specs = {name: spec_in_run(spec, config.data, feed.listings) for name, spec in validation_sources(config).items()}
    # By the global batch, so that the layout does not decide which sequences are scored.
    most = max(0, settings.steps) * recipe.batch.global_size
    seq_len = settings.seq_len or config.training.seq_len
    sets = open_on_all_ranks(specs, recipe, tokenizer, world, seq_len, most, feed.has_conversations)
    for name, each in sets.items():
        if each.corpus is not None and each.fingerprint in feed.source_fingerprints:
            raise InputError(
                f"The held-out set {shown(name)} is a copy of data that the job trains on. Name other data in "
                f"{specs[name].path_key}, or hold out a share of the training data with validation.split."
            )
    return HeldOutSets(sets, tokenizer, recipe.shape.vocab_size)
