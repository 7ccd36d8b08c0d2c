import pytest

from tests.helpers import tiny
from torchtitan.config.loading import load_config
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.summary import describe


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--model.flavor=8b"], "llama3 8b"),
        (["--model.dim=256"], "llama3 debugmodel"),
        (["--model.dim=576"], "llama3"),
        (["--model.flavor=8B", "--model.n_layers=2"], "llama3"),
    ],
)
def test_a_resized_model_is_not_called_by_its_flavor(flags, name):
    assert describe(check_recipe(load_config(flags), 1))["model"].partition(",")[0] == name


@pytest.mark.parametrize(("dataset", "is_noted"), [("synthetic", True), ("sample", False), (None, False)])
def test_a_job_on_other_text_is_told_that_validation_scores_the_sample(dataset, is_noted):
    notes = check_recipe(tiny(dataset=dataset, validation__enable=True), 1).notes()
    assert any("validation scores `sample`" in note for note in notes) == is_noted
