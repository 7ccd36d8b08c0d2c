import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import tiny
from torchtitan.errors import InputError, RunError
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.evaluation.generation.sampling import probabilities, sample_tokens
from torchtitan.kernels.choice import choose_kernels
from torchtitan.models.decoder import Decoder
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape

GREEDY = Sampling(temperature=0)
PROMPTS = [[5, 9, 2, 77, 31, 8, 8], [3], [40, 41, 42]]


@pytest.fixture(scope="module")
def decoder():
    """With weights large enough for attention to be sharp, so that a wrong key or position changes the tokens."""
    torch.manual_seed(0)
    shape = resolve_shape(tiny(layers=2).model)
    model = Decoder(shape.spec, choose_kernels(torch.device("cpu"))).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.3)
    return TextGenerator(model, describe(shape), vocab_size=90)


def test_greedy_is_the_argmax_of_the_plain_forward_pass(decoder):
    for prompt, made in zip(PROMPTS, decoder.generate(PROMPTS, 12, GREEDY), strict=True):
        logits = decoder.model(torch.tensor([prompt + made]))[0, len(prompt) - 1 : -1, :90]
        assert logits.argmax(-1).tolist() == made and len(set(made)) > 4


@given(st.lists(st.lists(st.integers(0, 100), min_size=1, max_size=9), min_size=1, max_size=3), st.integers(0, 9))
def test_cached_and_uncached_generation_agree(decoder, prompts, seed):
    sampling = Sampling(temperature=seed % 2, seed=seed)
    assert decoder.generate(prompts, 4, sampling) == decoder.generate(prompts, 4, sampling, cache=False)


def test_a_seed_repeats_and_rows_differ(decoder):
    first, second = decoder.generate([[1], [1]], 10, Sampling(seed=3))
    assert first != second and max(first + second) < 90
    assert decoder.generate([[1]], 10, Sampling(seed=3)) == [first] != decoder.generate([[1]], 10, Sampling(seed=4))


def test_a_stop_token_ends_its_row_alone(decoder):
    free = decoder.generate(PROMPTS, 10, GREEDY)
    stop = next(token for token in free[0][:-1] if token not in free[1])
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert decoder.generate(PROMPTS, 10, GREEDY, {stop}) == expected
    assert len(list(decoder.stream(PROMPTS[:1], 10, GREEDY, {stop}))) == len(expected[0])


def test_a_broken_model_is_said_to_be(decoder, monkeypatch):
    monkeypatch.setattr(decoder.model.norm, "forward", lambda x: x * torch.nan)
    with pytest.raises(RunError, match="not finite"):
        decoder.generate(PROMPTS, 2, Sampling())


@given(st.floats(0.1, 3), st.integers(1, 40), st.floats(0.05, 1), st.integers(0, 99))
def test_filters_as_transformers_does(temperature, top_k, top_p, seed):
    library = pytest.importorskip("transformers")
    logits = torch.randn(2, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    warped = library.TemperatureLogitsWarper(temperature)(None, logits)
    for warp in (library.TopKLogitsWarper(top_k), library.TopPLogitsWarper(top_p)):
        warped = warp(None, warped)
    torch.testing.assert_close(probabilities(logits, Sampling(temperature, top_k, top_p)), warped.softmax(-1))


def test_tokens_are_drawn_in_proportion():
    logits = torch.tensor([0.1, 0.0, 0.6, 0.3, 0.0]).log().expand(1000, -1)
    chosen = sample_tokens(logits, Sampling(), (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000)
    assert chosen.bincount(minlength=5).tolist() == [100, 0, 600, 300, 0]


@pytest.mark.parametrize("wrong", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 1.5}])
def test_wrong_sampling_is_refused(wrong):
    with pytest.raises(InputError):
        Sampling(**wrong)
