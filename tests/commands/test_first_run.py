"""The README's first job."""

import re

import numpy as np
import pytest

from tests.helpers import ROOT, rows, run
from torchtitan.config.loading import load_config
from torchtitan.data.documents.sample import read_sample, sample_files
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.summary import describe
from torchtitan.tokenizer.loading import load_tokenizer

FILE = ROOT / "train_configs" / "first_run.toml"


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_the_number_of_ranks_changes_neither_its_batch_nor_its_seed(ranks):
    recipe = check_recipe(load_config([f"--job.config_file={FILE}"]), ranks, read_checkpoint=False)
    assert (recipe.batch.global_size, recipe.config.debug.seed) == (24, 0)
    assert "follows the number of ranks" not in describe(recipe)["batch"]


def test_a_job_whose_batch_follows_its_ranks_says_so():
    assert "follows the number of ranks" in describe(check_recipe(load_config([]), 2, read_checkpoint=False))["batch"]


def unigram_entropy():
    tokenizer = load_tokenizer(None)
    tokens = [token for file in sample_files() for text in read_sample(file) for token in tokenizer.encode(text)]
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return -(shares * np.log(shares)).sum()


@pytest.mark.slow
def test_it_learns_to_write_words_and_prints_the_same_losses_and_digest_on_two_ranks(tmp_path):
    printed = []
    for ranks in "12":
        command = [ROOT / "run_llama_train.sh", f"--job.dump_folder={tmp_path / ranks}"]
        result = run(command, timeout=1200, CONFIG_FILE=str(FILE), NGPU=ranks)
        assert result.returncode == 0, result.stdout + result.stderr
        printed.append(re.findall(r"loss: +[\d.]+|digest .* is [0-9a-f]{16}", result.stdout))
    assert printed[0] == printed[1] and len(printed[0]) > 18 and any("digest" in each for each in printed[0])
    *_, last = rows(tmp_path / "2").values()
    assert last["val_loss"] <= unigram_entropy() - 1.5
    samples = re.findall(rf"sample step: {last['step']} .* -> (.*)", result.stdout)
    assert len(set(re.findall("[a-z]{2,}", " ".join(samples)))) >= 10
