"""What is refused, noted and shown of `training.freeze` before any rank starts."""

import pytest

from tests.helpers import flags, tiny
from tests.parallel.cases import SPARSE
from torchtitan.commands.main import run
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.summary import describe


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (r"norm,layers\.4", "matches no parameter"),
        ("(", "is not a regular expression"),
        ("layers,norm,tok", "leaves no parameter that trains"),
        ("^output", "matches only output.weight, which is the same parameter as tok_embeddings.weight"),
    ],
)
def test_bad_patterns_are_refused_by_name(patterns, message):
    with pytest.raises(InputError, match=f"training.freeze.* {message}"):
        check_recipe(tiny(tied=True, training__freeze=patterns), 1)


def test_config_check_shows_what_is_frozen(capsys):
    assert run(["config", "check", *flags(tied=True, training__freeze=r"tok_embeddings,layers\.0\.attention")]) == 0
    frozen = 101 * 40 + 40 * (2 * 48 + 2 * 24) + 40
    shown = capsys.readouterr().out
    assert f"{frozen:,} parameters" in shown and "output.weight is tok_embeddings.weight, and is frozen" in shown
    assert "backward ends in layers.0.feed_forward" in shown


def test_the_patterns_are_no_part_of_the_model_that_a_checkpoint_describes():
    frozen, whole = check_recipe(tiny(training__freeze="wq"), 1), check_recipe(tiny(), 1)
    assert frozen.shape.sizes() == whole.shape.sizes() and "frozen" not in describe(whole)


def test_settings_that_reach_only_frozen_parameters_are_noted():
    def notes(pattern):
        job = tiny(**SPARSE, training__freeze=pattern, optimizer__groups="[{match='router', lr_scale=2}]")
        return [note for note in check_recipe(job, 1).notes() if "frozen" in note]

    assert [note.split(":")[0] for note in notes("router")] == ["optimizer.groups", "model.moe.bias_update_rate"]
    assert not notes(r"0\.moe\.router")
