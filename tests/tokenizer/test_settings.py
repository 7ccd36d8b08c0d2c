"""The files beside a `tokenizer.json`, against `transformers`."""

import json
import pickle
import shutil

import pytest
import xxhash

from tests.checkpoint.foreign_models import TEXT, command, transformers
from tests.helpers import curve, flags
from tests.tokenizer.kinds import byte_level, listed, save, write
from torchtitan.errors import InputError
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer, stored_tokenizer_for, tokenizer_from
from torchtitan.training import job

SIZE = 300
CHAT = listed(SIZE, "<|im_start|>", "<|im_end|>", "<think>", plain=["<think>"])
OUTSIDE = {
    "listed in the configuration": {"tokenizer_config": {"eos_token": "<|im_end|>", "added_tokens_decoder": CHAT}},
    "listed with gaps": {"tokenizer_config": {"eos_token": "<b>", "added_tokens_decoder": listed(350, "<a>", "<b>")}},
    "added_tokens.json": {
        "tokenizer_config": {"eos_token": "<end>"},
        "added_tokens": {"<end>": SIZE + 1, "<think>": SIZE},
    },
    "roles": {
        "tokenizer_config": {
            "pad_token": "<pad>",
            "image_token": "<image>",
            "additional_special_tokens": ["<x>", "<y>"],
            "unk_token": "<unk>",
            "eos_token": "<end>",
        }
    },
    "the map wins": {"tokenizer_config": {"eos_token": "<s>"}, "special_tokens_map": {"eos_token": "</s>"}},
    "the map is outdated": {
        "tokenizer_config": {"eos_token": "<s>", "added_tokens_decoder": listed(0, "<s>", "</s>")},
        "special_tokens_map": {"eos_token": "</s>"},
    },
}


def their(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def raw_files(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def first_fingerprint(folder):
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    files = {name: text for name, text in raw_files(folder).items() if name in names}
    return xxhash.xxh3_128_hexdigest(json.dumps(files, sort_keys=True).encode())


@pytest.mark.parametrize("case", OUTSIDE)
def test_tokens_outside_tokenizer_json_have_the_ids_of_transformers(tmp_path, case):
    ours = load_tokenizer(source := save(tmp_path / "source", byte_level(SIZE), **OUTSIDE[case]))
    stored, theirs = tokenizer_from(ours.files), their(source)
    for each in (theirs, their(write(tmp_path / "export", for_transformers(stored)))):
        assert (ours.vocabulary(), ours.eos_id) == (each.get_vocab(), each.eos_token_id)
        assert ours.encode("a<think>b") == each.encode("a<think>b")
    assert (stored.vocabulary(), stored.fingerprint) == (ours.vocabulary(), ours.fingerprint)
    # A token cache with the earlier ids is not used again, and every other is.
    assert (ours.fingerprint == first_fingerprint(source)) == (case in ("roles", "the map is outdated"))


# The EOS and the size that c4e945e gave each.
FIRST_READ = {
    "listed in the configuration": (SIZE, SIZE + 1),
    "listed with gaps": (SIZE, SIZE + 1),
    "added_tokens.json": (SIZE, SIZE + 1),
    "roles": (SIZE, SIZE + 1),
    "the map wins": (0, SIZE),
    "the map is outdated": (0, SIZE),
}


@pytest.mark.parametrize("case", OUTSIDE)
def test_a_tokenizer_of_the_first_release_is_rewritten_with_the_ids_that_it_had(tmp_path, case):
    source = save(tmp_path / "source", byte_level(SIZE), **OUTSIDE[case])
    migrated, named = tokenizer_from(raw_files(source)), load_tokenizer(source)
    ids = byte_level(SIZE).encode("a<think>b").ids
    copies = [tokenizer_from(migrated.files), load_tokenizer(write(tmp_path / "copy", migrated.files))]
    if case != "the map is outdated":  # which both releases read alike
        copies += [stored_tokenizer_for(files, named) for files in (raw_files(source), migrated.files)]
    for each in (migrated, pickle.loads(pickle.dumps(migrated)), *copies):
        assert (each.eos_id, each.vocab_size, each.encode("a<think>b")) == (*FIRST_READ[case], ids)
        assert each.fingerprint == first_fingerprint(source)
    exported = their(write(tmp_path / "export", for_transformers(migrated)))
    assert (exported.eos_token_id, len(exported), exported.encode("a<think>b")) == (*FIRST_READ[case], ids)
    assert stored_tokenizer_for(named.files, named) is None


def test_dropout_is_turned_off_here_and_in_an_export(tmp_path, caplog):
    ours = load_tokenizer(save(tmp_path / "source", byte_level(dropout=0.5)))
    plain = load_tokenizer(save(tmp_path / "plain", byte_level()))
    assert "BPE dropout of 0.5, which is turned off" in caplog.text
    exported = their(write(tmp_path / "export", for_transformers(ours)))
    assert ours.encode(TEXT * 20) == plain.encode(TEXT * 20) == exported.encode(TEXT * 20)
    assert ours.gives_same_ids(plain) and ours.fingerprint != first_fingerprint(tmp_path / "source")


def test_an_export_adds_the_bos_that_only_the_configuration_asks_for(tmp_path):
    config = {"bos_token": "<s>", "add_bos_token": True}
    ours = load_tokenizer(save(tmp_path / "source", byte_level(), tokenizer_config=config))
    assert their(write(tmp_path / "export", for_transformers(ours))).encode(TEXT) == [0, *ours.encode(TEXT)]


def test_chat_templates_are_kept_and_change_no_fingerprint(tmp_path):
    source = save(tmp_path / "source", byte_level())
    write(source, {"chat_template.jinja": "{{ 1 }}"})
    assert load_tokenizer(source).fingerprint == first_fingerprint(source)
    write(source / "additional_chat_templates", {"tools.jinja": "{{ 2 }}"})
    exported = their(write(tmp_path / "export", for_transformers(tokenizer_from(load_tokenizer(source).files))))
    assert exported.chat_template == their(source).chat_template == {"default": "{{ 1 }}", "tools": "{{ 2 }}"}


@pytest.mark.parametrize("part", ["merges", "normalizer", "eos"])
def test_other_ids_are_told_apart(tmp_path, part):
    document, config = json.loads(byte_level().to_str()), {"eos_token": "</s>"}
    first = tokenizer_from({"tokenizer.json": json.dumps(document), "tokenizer_config.json": json.dumps(config)})
    document["model"]["merges"] = document["model"]["merges"][:: -1 if part == "merges" else 1]
    document["normalizer"] = {"type": "Lowercase"} if part == "normalizer" else None
    config["eos_token"] = "<s>" if part == "eos" else "</s>"
    other = tokenizer_from({"tokenizer.json": json.dumps(document), "tokenizer_config.json": json.dumps(config)})
    assert not first.gives_same_ids(other) and (first.vocabulary_digest == other.vocabulary_digest) == (part == "eos")


@pytest.mark.parametrize("config", [[], {"added_tokens_decoder": {"x": {}}}, {"eos_token": 5}])
def test_a_bad_configuration_is_named(tmp_path, config):
    with pytest.raises(InputError, match="or its configuration"):
        load_tokenizer(save(tmp_path, byte_level(SIZE), tokenizer_config=config))


def test_a_tokenizer_that_names_no_eos_takes_its_models(tmp_path):
    ours = load_tokenizer(save(tmp_path / "a", byte_level(SIZE), config={"bos_token_id": 1, "eos_token_id": 1}))
    assert ours.document_ends == tokenizer_from(ours.files).document_ends == ([], [1])
    assert their(write(tmp_path / "export", for_transformers(ours))).eos_token == "</s>"
    own = save(tmp_path / "b", byte_level(SIZE), config={"eos_token_id": 1}, tokenizer_config={"eos_token": "<s>"})
    assert load_tokenizer(own).eos_id == 0
    assert load_tokenizer(save(tmp_path / "c", byte_level(SIZE), config={"eos_token_id": 99})).eos_id is None


def test_a_model_that_learned_no_eos_keeps_its_tokenizer(tmp_path):
    first = raw_files(save(tmp_path, byte_level(SIZE), tokenizer_config={"model_max_length": 99}))
    named = load_tokenizer(save(tmp_path, byte_level(SIZE), config={"eos_token_id": 1}))
    assert stored_tokenizer_for(first, named).document_ends == ([], [])
    assert stored_tokenizer_for(named.files, named) is None


def test_a_folder_with_two_tokenizers_is_refused(tmp_path):
    (tmp_path / "original").mkdir()
    shutil.copy(DEFAULT_PATH, tmp_path / "original")
    assert load_tokenizer(write(tmp_path, for_transformers(load_tokenizer()))).gives_same_ids(load_tokenizer())
    with pytest.raises(InputError, match="two different tokenizers"):
        load_tokenizer(save(tmp_path, byte_level(SIZE)))


@pytest.mark.slow
def test_a_run_that_began_with_the_first_reader_keeps_its_ids(tmp_path, monkeypatch):
    source = save(tmp_path / "source", byte_level(SIZE), **OUTSIDE["listed in the configuration"])
    first = tokenizer_from(raw_files(source))
    first.files = raw_files(source)
    assert (first.eos_id, first.vocab_size, first.fingerprint) == (SIZE, SIZE + 1, first_fingerprint(source))
    (tmp_path / "text.jsonl").write_text((json.dumps({"text": "a<think>b the other"}) + "\n") * 200)
    options = {"model__tokenizer_path": source, "model__vocab_size": None, "model__dim": 48, "dataset": None}
    options |= {"data": tmp_path / "text.jsonl", "checkpoint__enable": True, "lr_scheduler__total_steps": 3}
    with monkeypatch.context() as patch:
        patch.setattr(job, "load_tokenizer", lambda _: first)
        assert command("train", *flags(**options, steps=3, dump=tmp_path / "whole")) == 0
        assert command("train", *flags(**options, steps=1, dump=tmp_path / "cut")) == 0
    for steps in (2, 3):
        assert command("train", *flags(**options, steps=steps, dump=tmp_path / "cut")) == 0
    assert curve(tmp_path / "cut", "loss") == curve(tmp_path / "whole", "loss")

    for run in ("whole", "cut"):
        words = [tmp_path / run / "checkpoint/step-3", tmp_path / "export", "--model.tokenizer_path", source]
        assert command("checkpoint", "export", *words) == 0
        theirs = their(tmp_path / "export")
        assert (theirs.eos_token_id, len(theirs)) == (SIZE, SIZE + 1)
        assert theirs.encode("a<think>b") == first.encode("a<think>b")
