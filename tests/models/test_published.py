"""Published models, shrunk: their configurations, tokenizers, balancing and sampling, against `transformers`."""

import json
import logging

import numpy as np
import pytest
import torch

from tests.checkpoint.foreign_models import command, edit_json, refusal, transformers
from tests.data.corpora import save_jsonl
from tests.helpers import rows
from tests.jobs import finish
from tests.models.in_transformers import ours, reload
from tests.models.published import EXACT, FROM_THE_FOLDER, PUBLISHED, make_published, save_byte_tokenizer
from torchtitan.checkpoint.interop.hf_config import balancing_in, read_sizes
from torchtitan.checkpoint.interop.hints import inherited_balancing
from torchtitan.checkpoint.state import State
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.generation_config import resolve_sampling
from torchtitan.evaluation.generation.request import GenerationRequest, Sampling
from torchtitan.evaluation.generation.sampling import probabilities
from torchtitan.log import logger
from torchtitan.models.resolve import resolve_shape, shape_from
from torchtitan.tokenizer.loading import load_tokenizer

TOKENS = torch.randint(101, (2, 24), generator=torch.Generator().manual_seed(1))
IMAGE = {"extra_special_tokens": {"image_token": "<image_soft_token>"}}
QUICK = ("llama3/3.2-1B", "gemma3 1B", "deepseek_v3/Kimi-K2")


@pytest.mark.parametrize("name", [name for name in PUBLISHED if " " in name])
def test_a_flavor_is_the_published_model(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(config := PUBLISHED[name]))
    family, flavor = name.split()
    expected = resolve_shape(ModelConfig(name=family, flavor=flavor), config["vocab_size"])
    assert shape_from(read_sizes(tmp_path / "config.json") | {"mtp_depth": 0}).spec == expected.spec


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]
)
def test_the_logits_are_those_of_transformers(tmp_path, name):
    theirs = make_published(tmp_path, name)
    # Far enough for the scaled frequencies to show. gpt-oss's sharp scores would also show their angles' rounding.
    positions = torch.arange(24)[None] * (8 if "gpt_oss" in name else 20)
    with torch.no_grad():
        expected = theirs(TOKENS, torch.ones_like(TOKENS), positions).logits
        torch.testing.assert_close(ours(tmp_path)(TOKENS, positions), expected, atol=2e-4, rtol=0)


def test_a_known_class_under_a_type_of_its_own_exports_as_that_class(tmp_path, capsys):
    theirs = make_published(tmp_path / "model", "deepseek_v3/Kimi-K2")
    assert command("checkpoint", "export", tmp_path / "model", tmp_path / "out") == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "deepseek_v3"
    torch.testing.assert_close(reload(tmp_path / "out")(TOKENS).logits, theirs(TOKENS).logits)
    edit_json(tmp_path / "model" / "config.json", model_type="mixtral")
    assert "model_type = 'mixtral'" in refusal(capsys, "checkpoint", "export", tmp_path / "model", tmp_path / "never")


def generated(capsys, folder, *words):
    capsys.readouterr()
    words = "--prompt", "The ferry", "--max-new-tokens", 12, "--ignore-eos", "--json", *EXACT, *words
    assert command("generate", "--checkpoint", folder, *words) == 0
    return json.loads(capsys.readouterr().out)["token_ids"]


def greedy(model, tokenizer, **options):
    ids = tokenizer("The ferry", return_tensors="pt").input_ids
    return model.generate(ids, do_sample=False, max_new_tokens=12, **options)[0, ids.size(1) :].tolist()


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(("name", "size"), [("gemma3 1B", 259), ("gemma3 4B", 323)])
def test_gemmas_image_token_lies_past_the_embedding_or_in_its_padding(tmp_path, capsys, name, size):
    theirs = make_published(folder := tmp_path / "model", name, size)
    tokenizer = save_byte_tokenizer(folder, **IMAGE)
    assert len(tokenizer) == 260
    expected = greedy(theirs, tokenizer, suppress_tokens=list(range(260, size)) or None)
    assert generated(capsys, folder, "--temperature", 0) == expected

    data = save_jsonl(tmp_path / "text.jsonl", [f"An <image_soft_token> of ferry {n}." for n in range(60)])
    job = FROM_THE_FOLDER | {"checkpoint__initial_load_path": folder, "dataset": None, "data": data, "lr": 0}
    finish(tmp_path / "run", **job, steps=1)
    assert command("checkpoint", "export", tmp_path / "run" / "checkpoint" / "step-1", tmp_path / "out") == 0
    assert reload(tmp_path / "out").config.vocab_size == size and load_tokenizer(tmp_path / "out").vocab_size == 260
    assert generated(capsys, tmp_path / "out", "--temperature", 0) == expected


@pytest.mark.parametrize(
    ("settings", "needed"),
    [(IMAGE, 259), ({"eos_token": "<end>"}, 260), (IMAGE | {"chat_template": "<image_soft_token>{{ messages }}"}, 260)],
)
def test_a_special_token_needs_a_row_if_a_sample_has_it(tmp_path, settings, needed):
    save_byte_tokenizer(tmp_path, **settings)
    assert load_tokenizer(tmp_path).needed_rows == needed


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("mixtral 8x22B", 0.01 / 280),
        ("mixtral 8x7B", 0.02 * 2 / 32),
        ("olmoe 1B-7B", 0.01 * 8 / 16),
        ("qwen3 30B-A3B", 0.001 * 8 / 48),
        ("deepseek_v3/Kimi-K2", 0.001),
    ],
)
def test_a_mixture_brings_its_own_balancing(name, weight):
    assert balancing_in(PUBLISHED[name]) == {"aux_loss_weight": pytest.approx(weight)}


def test_the_published_coefficient_of_gpt_oss_is_replaced_with_a_note_unless_the_file_turns_it_on(tmp_path, capsys):
    config = PUBLISHED["gpt_oss 20B"]
    for fields, taken in (({}, 0.001), ({"output_router_logits": True}, 0.9), ({"router_aux_loss_coef": 0.5}, 0.5)):
        assert balancing_in(config | fields) == {"aux_loss_weight": pytest.approx(taken * 4 / 24)}
    make_published(tmp_path / "model", "gpt_oss 20B")
    assert command("checkpoint", "import", tmp_path / "model", tmp_path / "step-0") == 0
    assert "Training takes it as 0.001" in "".join(capsys.readouterr())


def test_gemmas_multimodal_file_leaves_most_sizes_to_the_class(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    file = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (path := tmp_path / "config.json").write_text(json.dumps(file))
    assert shape_from(read_sizes(path)).spec == resolve_shape(ModelConfig(name="gemma3", flavor="4B")).spec


def test_a_wrong_coefficient_is_refused():
    with pytest.raises(InputError, match="router_aux_loss_coef = -1 should be"):
        balancing_in(PUBLISHED["mixtral 8x7B"] | {"router_aux_loss_coef": -1})


def test_a_run_that_took_the_familys_balancing_keeps_it():
    state = State({}, settings={"model.moe.aux_loss_weight": None}, hints={"config": PUBLISHED["mixtral 8x22B"]})
    assert not any(inherited_balancing(state, goes_on=True).values())
    assert inherited_balancing(state, goes_on=False) == {"model.moe.aux_loss_weight": pytest.approx(0.01 / 280)}


def test_the_balancing_loss_is_that_of_transformers_also_after_an_import_and_a_resume(tmp_path):
    """It pools the layers and the rows, which is the same thing where there is one of each."""
    theirs = make_published(tmp_path / "model", "mixtral 8x7B", num_hidden_layers=1)
    assert command("checkpoint", "import", tmp_path / "model", tmp_path / "step-0") == 0
    np.save(tmp_path / "tokens.npy", TOKENS.flatten().numpy())
    job = FROM_THE_FOLDER | {"dataset": None, "data": tmp_path / "tokens.npy", "data__shuffle": False, "lr": 0}
    job |= {"seq_len": 23, "batch": 1, "local": 1}
    finish(tmp_path / "run", **job, checkpoint__initial_load_path=tmp_path / "step-0", steps=1)
    finish(tmp_path / "run", **job, steps=2)
    expected = [0.02 * theirs(row[None, :-1], output_router_logits=True).aux_loss.item() for row in TOKENS]
    assert [row["aux_loss"] for row in rows(tmp_path / "run").values()] == pytest.approx(expected, rel=1e-5)


def test_generate_follows_the_generation_config_unless_a_flag_decides(tmp_path, capsys):
    theirs, tokenizer = make_published(tmp_path, "qwen3 0.6B", 259), save_byte_tokenizer(tmp_path)
    plain = greedy(theirs, tokenizer)
    own = {"repetition_penalty": 3.0, "suppress_tokens": plain[:1]}
    edit_json(tmp_path / "generation_config.json", do_sample=True, top_k=1, **own)
    penalised, suppressed = greedy(theirs, tokenizer, **own), greedy(theirs, tokenizer, suppress_tokens=plain[:1])
    assert len({*map(tuple, (plain, penalised, suppressed))}) == 3
    assert generated(capsys, tmp_path) == generated(capsys, tmp_path, "--no-cache") == penalised
    assert generated(capsys, tmp_path, "--repetition-penalty", 1) == suppressed


def test_sampling_is_that_of_transformers():
    logits, options = torch.randn(3, 50, generator=torch.Generator().manual_seed(0)), (0.6, 20, 0.95, 0.2)
    kinds = "TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"
    expected = logits
    for kind, option in zip(kinds, options, strict=True):
        expected = getattr(transformers, kind)(option)(None, expected)
    found = probabilities(logits, Sampling(*options[:3], min_p=options[3]))
    torch.testing.assert_close(found.float(), expected.softmax(-1))


def test_no_option_of_a_generation_config_passes_in_silence(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    request = GenerationRequest("m", [""], 1, Sampling(top_p=0.5), left_open=("temperature", "top_k"))
    with caplog.at_level(logging.INFO, logger.name):
        own = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "num_beams": 4, "typical_p": 1.0}
        assert resolve_sampling(request, own, "m") == Sampling(0.6, 20, 0.5)
    assert "num_beams = 4" in caplog.text and "typical_p" not in caplog.text and "--top-k 20" in caplog.text
    assert resolve_sampling(request, {"do_sample": False, "temperature": 0.6}, "m").temperature == 0
    with pytest.raises(InputError, match="has temperature = 'hot'"):
        resolve_sampling(request, {"temperature": "hot"}, "m")
