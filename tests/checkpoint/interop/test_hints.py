"""An export keeps what its source said, unless training has changed it."""

import json

import pytest
import torch

from tests.checkpoint.foreign_models import SCALED, SIZELESS, command, edit_json, load_quietly, make_model, transformers
from tests.checkpoint.interop.writers import write_meta
from tests.helpers import flags
from tests.tokenizer.kinds import byte_level, save, sentencepiece
from torchtitan.checkpoint.interop.conversion import plan_export
from torchtitan.checkpoint.interop.hf_config import read_sizes
from torchtitan.checkpoint.interop.hints import hints_for, read_hints
from torchtitan.checkpoint.state import Progress, State
from torchtitan.models.resolve import shape_from
from torchtitan.tokenizer.loading import load_tokenizer

SAID = {"initializer_range": 0.3, "use_cache": False, "pad_token_id": 7, "bos_token_id": 0, "eos_token_id": 1, "a": [1]}
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [9, 1], "suppress_tokens": [20]}
TOKENIZER = {"bos_token": "<s>", "eos_token": "</s>", "model_max_length": 128, "padding_side": "left"}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("source"), vocab_size=448, rope_parameters=SCALED)
    edit_json(folder / "config.json", **SAID)
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return save(folder, byte_level(320), tokenizer_config=TOKENIZER)


def planned(source, seq_len=16, tokenizer=None, **changes):
    state = State(read_sizes(source / "config.json"), load_tokenizer(source).files, hints=read_hints(source))
    tokenizer = load_tokenizer(tokenizer or source)
    return plan_export(shape_from(state.sizes | changes), tokenizer, hints_for(state, tokenizer), seq_len, None)


def assert_kept(source, export):
    said = {key: value for key, value in read(source, "config").items() if key != "transformers_version"}
    assert said.items() <= read(export, "config").items()
    assert read(export, "generation_config") == SAMPLING | {
        "bos_token_id": 0,
        "suppress_tokens": [20, *range(320, 448)],
    }
    assert TOKENIZER.items() <= read(export, "tokenizer_config").items()
    assert load_quietly(export)[1].chat_template == TEMPLATE


def test_an_import_and_an_export_keep_all_that_the_source_said(source, tmp_path):
    assert command("checkpoint", "import", source, tmp_path / "step-0") == 0
    for start in (tmp_path / "step-0", tmp_path / "export"):  # the second replaces an earlier export
        assert command("checkpoint", "export", start, tmp_path / "export") == 0
        assert_kept(source, tmp_path / "export")
    torch.manual_seed(0)
    model = load_quietly(tmp_path / "export")[0]
    assert 250 < model.generate(torch.tensor([[0]] * 8), min_new_tokens=12, max_new_tokens=12, top_k=0).max() < 320


@pytest.mark.slow
def test_so_do_a_run_its_resume_and_a_run_from_its_weights(source, tmp_path):
    job = {"checkpoint__enable": True, "checkpoint__last_save_in_hf": True}
    for steps, start in ((1, source), (2, None)):
        words = flags(SIZELESS, **job, checkpoint__initial_load_path=start, steps=steps, dump=tmp_path / "first")
        assert command("train", *words) == 0
    assert_kept(source, start := tmp_path / "first/checkpoint/step-2")
    words = flags(SIZELESS, checkpoint__enable=True, checkpoint__initial_load_path=start, steps=1, dump=tmp_path)
    assert command("train", *words) == 0
    assert command("checkpoint", "export", tmp_path / "checkpoint/step-1", tmp_path / "export") == 0
    assert_kept(source, tmp_path / "export")


def test_what_training_changed_is_not_kept(source, tmp_path):
    export = planned(source, seq_len=512, rope_scaling="none", rope_theta=7.0, sliding_window=8)
    (tmp_path / "config.json").write_text(json.dumps(export.config))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    assert theirs.rope_parameters == {"rope_type": "default", "rope_theta": 7.0}
    assert (theirs.model_type, theirs.sliding_window, theirs.max_position_embeddings) == ("mistral", 8, 512)
    assert SAID.items() <= export.config.items()
    assert json.loads(export.tokenizer["tokenizer_config.json"])["model_max_length"] == 512


def test_under_a_new_tokenizer_each_id_is_that_of_the_same_text_or_is_dropped(source, tmp_path):
    model, old = sentencepiece(), load_tokenizer(source)
    model.add_special_tokens(["<end>"])
    new = load_tokenizer(save(tmp_path, model, tokenizer_config={"eos_token": "<end>"}))
    export = planned(source, tokenizer=tmp_path)
    assert [new.decode([token]) for token in export.generation["eos_token_id"]] == [old.decode([9]), "</s>", "<end>"]
    assert new.decode([export.config["pad_token_id"]]) == old.decode([7]) and export.config["pad_token_id"] != 7
    suppressed, *padding = export.generation["suppress_tokens"]
    assert new.decode([suppressed]) == old.decode([20]) and padding == list(range(new.vocab_size, 448))
    assert (export.config["bos_token_id"], export.generation["temperature"]) == (1, 0.6)

    state = State({}, old.files, hints={"stop_ids": [old.eos_id]})
    assert hints_for(state, load_tokenizer()) == {"stop_ids": []}


def test_the_ids_of_a_source_with_no_tokenizer_outlast_a_run_on_token_files(source):
    saved = hints_for(State({}, hints={"stop_ids": [1]}), load_tokenizer())
    saved = hints_for(State({}, load_tokenizer().files, hints=saved), load_tokenizer(), goes_on=True)
    assert hints_for(State({}, load_tokenizer().files, hints=saved), load_tokenizer(source)) == {"stop_ids": [1]}


@pytest.mark.slow
def test_a_run_under_a_new_tokenizer_saves_no_stale_stop_id(source, tmp_path):
    new = save(tmp_path / "new", byte_level(300), tokenizer_config={"eos_token": "<s>"})
    (new / "tokenizer.json").write_text((new / "tokenizer.json").read_text().replace("</s>", "<other>"))
    job = {"checkpoint__initial_load_path": source, "checkpoint__accept_changes": "tokenizer"}
    words = flags(SIZELESS, **job, model__tokenizer_path=new, checkpoint__enable=True, steps=1, dump=tmp_path)
    assert command("train", *words) == 0
    assert command("checkpoint", "export", tmp_path / "checkpoint/step-1", tmp_path / "export") == 0
    assert read(tmp_path / "export", "generation_config")["eos_token_id"] == [9, 0]


def test_a_model_keeps_the_longest_context_that_it_was_trained_on():
    state = State({}, settings={"training.seq_len": 8192}, progress=Progress(1, 1, 1))
    assert hints_for(state, None) == {"context_length": 8192}
    assert hints_for(state, None, goes_on=True) == {}


def test_the_packaged_tokenizer_says_nothing_of_a_much_larger_vocabulary(source):
    shapes = [shape_from(read_sizes(source / "config.json") | {"vocab_size": rows}) for rows in (2304, 50_304)]
    padded, other = (plan_export(shape, load_tokenizer(), {}, 16, None).generation for shape in shapes)
    assert padded["suppress_tokens"] == list(range(2256, 2304)) and "suppress_tokens" not in other


@pytest.mark.parametrize(
    ("params", "length", "stops"),
    [
        ({"rope_theta": None, "use_scaled_rope": None}, 4096, ["<|end_of_text|>", "<|eot_id|>"]),
        ({"use_scaled_rope": None}, 8192, ["<|end_of_text|>", "<|eot_id|>"]),
        ({}, 131_072, ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]),
    ],
    ids=["llama 2", "llama 3", "llama 3.1"],
)
def test_metas_weights_get_the_length_and_special_tokens_of_their_release(tmp_path, params, length, stops):
    write_meta(tmp_path / "meta", 1)
    edit_json(tmp_path / "meta/params.json", **params)
    assert command("checkpoint", "export", tmp_path / "meta", tmp_path / "export") == 0
    model, tokenizer = load_quietly(tmp_path / "export")
    assert model.config.max_position_embeddings == length
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == stops
