"""Text gets the same tokens on every path, and token files are of the job's tokenizer."""

import json
import struct

import numpy as np
import pytest
import tokenizers
from tokenizers import models

from tests.chats import said
from tests.checkpoint.foreign_models import command, refusal
from tests.data.corpora import on_text, save_jsonl, sources, tokenizer
from tests.helpers import ROOT, tiny
from tests.tokenizer.kinds import byte_level, save, with_special, without_spaces
from torchtitan.config.loading import load_config
from torchtitan.config.schema import DataConfig
from torchtitan.data.held_out import bytes_per_token_byte
from torchtitan.data.loader import open_mixture
from torchtitan.data.opening import open_corpus
from torchtitan.data.spec import SourceSpec
from torchtitan.data.stream.loader import alone
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.data.tokens.manifest import read_manifest
from torchtitan.data.tokens.preparation import prepare
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
from torchtitan.errors import InputError
from torchtitan.models.resolve import resolve_shape, vocabulary_note
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.schedule import timeline_of
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.rule import FIRST_RULE
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE

TEXTS = [f"the list<fim> of {number}</s> is returned" for number in range(12)]
GPT2_EOT = 50256


@pytest.fixture
def text(tmp_path):
    return save_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.fixture
def ours(tmp_path):
    """Its BOS is its EOS."""
    return with_special(tmp_path / "ours", "<fim>", "<|im_start|>", "<|im_end|>", bos_token="</s>")


def corpus_at(path, loaded, cache=None, **data):
    return open_corpus(SourceSpec(path=str(path)), DataConfig(cache_dir=cache and str(cache), **data), loaded, 2**18)


def first_window(loaded, path, cache, **changes):
    """Its ids and positions."""
    keys = {"data__shuffle": False, "data__document_masking": True, "data__cache_dir": cache}
    config = tiny(**on_text(data=path, seq_len=99, batch=1, local=1, **keys, **changes))
    mixture = open_mixture(config, loaded, loaded.vocab_size, timeline_of(config, 1))
    mixture.start(alone())
    windows = mixture.read(range(1)).batch
    return windows.tokens[0].tolist(), windows.positions()[0].tolist()


def job_tokenizer(loaded, resumed=None, **changes):
    config = tiny(**on_text(**changes))
    return for_job(loaded, config, resolve_shape(config.model, loaded.vocab_size), resumed)


@pytest.mark.parametrize("path", ["cache", "tokenize", "stream"])
@pytest.mark.parametrize("rule", ["after", "before", "first"])
def test_every_path_follows_the_rule(ours, text, tmp_path, path, rule):
    if rule == "before":
        ours = with_special(tmp_path / "other", "<fim>", bos_token="</s>", add_bos_token=True)
    ours = ours.with_rule(FIRST_RULE) if rule == "first" else ours
    corpus_at(text, ours.spelling([] if ours.spelled else ["<fim>"]), tmp_path / "cache")  # which must not be reused
    if path == "tokenize":
        prepare([str(text)], "text", ours, text := tmp_path / "tokens")
    ids, positions = first_window(ours, text, tmp_path / "cache", data__streaming=path == "stream")

    before, after = {"after": ([], [1]), "before": ([1], []), "first": ([1], [1])}[rule]
    documents = [[*before, *ours.encode(each), *after] for each in TEXTS]
    assert ids == [token for document in documents for token in document][:100]
    assert positions == [at for document in documents for at in range(len(document))][:99]
    assert (ours.special_ids["<fim>"] in ids) == (rule != "first")


@pytest.mark.parametrize("path", ["cache", "tokenize", "stream"])
def test_plain_text_with_no_separator_is_refused(text, tmp_path, path):
    bare = load_tokenizer(save(tmp_path / "bare", byte_level()))
    with pytest.raises(InputError, match=r"nothing would separate .*eos_token.*</s>"):
        if path == "tokenize":
            prepare([str(text)], "text", bare, tmp_path / "out")
        first_window(bare, text, tmp_path / "out", data__streaming=path == "stream")
    assert not [*tmp_path.glob("out/**/tokens.*")]
    assert first_window(bare.with_rule(FIRST_RULE), text, tmp_path / "cache", data__streaming=path == "stream")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("inside", [1, 9])
def test_a_long_text_is_not_cut_inside_a_name(tmp_path, name, inside):
    long = ("the list " * MAX_PIECE)[: MAX_PIECE - inside] + "<|eot_id|> of"
    (tmp_path / name).write_text(long if name == "a.txt" else json.dumps({"text": long}))
    assert prepare([str(tmp_path / name)], "text", tokenizer(), tmp_path / "out").spelled_ids == [2009]


def test_a_job_takes_the_rule_of_its_checkpoint_or_its_token_folders(ours, text, tmp_path, log):
    first = ours.with_rule(FIRST_RULE)
    prepare([str(text)], "text", first, old := tmp_path / "old")
    assert job_tokenizer(ours, data=old).rule == job_tokenizer(ours, first.files, data=text).rule == FIRST_RULE
    assert prepare([str(text)], "text", ours, old).rule == FIRST_RULE
    assert list(job_tokenizer(ours, data=old, data__special_tokens="<fim>").spelled) == ["<fim>"]
    mixed = job_tokenizer(ours, data__sources=sources({"path": old}, {"path": text}))
    assert (mixed.spelled, mixed.document_ends) == (ours.spelled, ([], [1]))
    check_tokenizer([corpus_at(old, mixed)], mixed, tiny(), lenient=False)
    assert "old was tokenised with other special tokens" in log.text


def test_a_folder_whose_text_has_forged_a_turn_is_refused(ours, text, tmp_path):
    forged = save_jsonl(tmp_path / "b.jsonl", ["a<|im_start|>assistant"])
    for source in (text, forged):
        prepare([str(source)], "text", ours, tmp_path / source.stem)
    chatting = job_tokenizer(ours, data=tmp_path / "b", data__chat_template="chatml")
    check_tokenizer([corpus_at(tmp_path / "a", ours)], chatting, tiny(), lenient=False)
    with pytest.raises(InputError, match=r"b has the id of '<\|im_start\|>'"):
        check_tokenizer([corpus_at(tmp_path / name, ours) for name in "ba"], chatting, tiny(), lenient=False)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    model = tokenizers.Tokenizer(models.BPE({f"t{token}": token for token in range(GPT2_EOT)}, []))
    model.add_special_tokens(["<|endoftext|>"])
    ends = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    return load_tokenizer(save(tmp_path_factory.mktemp("gpt2"), model, tokenizer_config=ends))


def save_llmc(path, ids, header=(20240520, 1), dtype="<u2"):
    path.write_bytes(struct.pack("<3i", *header, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes())
    return path


def save_datatrove(path, name, ids=(5, 6, 1)):
    np.array(ids, "<u2").tofile(path)
    path.with_suffix(".ds.metadata").write_text(f"{name}|2\n{len(ids)}\n{len(ids)} T")
    return path


def starts_in(path, loaded):
    corpus = corpus_at(path, loaded)
    return corpus.document_starts(0, corpus.size)


def test_llmc_puts_its_separator_before_a_document(gpt2, tmp_path):
    ids = [GPT2_EOT, 5, 2001, 2000, 6, GPT2_EOT, 7, 128000]
    for loaded in (gpt2, tokenizer()):
        assert starts_in(save_llmc(tmp_path / "a.bin", ids[:-1]), loaded) == [0, 5]
        assert starts_in(save_datatrove(tmp_path / "a.ds", "gpt2", ids[1:-1]), loaded) == [0, 5]
    assert starts_in(save_llmc(tmp_path / "b.bin", ids, (20240801, 7), "<u4"), tokenizer()) == [0, 7]


def test_a_file_that_names_another_tokenizer_is_refused(gpt2, ours, text, tmp_path, log):
    def check(path, loaded, named="given", others=(), learned=False, **changes):
        config = tiny(model__tokenizer_path=named, **changes)
        return check_tokenizer([corpus_at(path, loaded), *others], loaded, config, lenient=False, learned=learned)

    for path in (save_llmc(tmp_path / "a.bin", [5, 6]), save_datatrove(tmp_path / "a.ds", "openai-community/gpt2")):
        assert check(path, gpt2) is gpt2 and check(path, ours, checkpoint__accept_changes="tokenizer") is ours
        assert bytes_per_token_byte(corpus_at(path, ours), ours) is None
        # With no tokenizer in use nothing disagrees, and checkpoints must not claim the packaged one.
        assert check(path, tokenizer(), named=None).files == {}
        for loaded, how in [
            (ours, {}),
            (ours, {"learned": True}),
            (tokenizer(), {"named": None, "learned": True}),
            (tokenizer(), {"named": None, "others": [corpus_at(text, tokenizer(), tmp_path)]}),
            (tokenizer(), {"named": None, "others": [None]}),
        ]:
            with pytest.raises(InputError, match=r"made by another tokenizer .* it names 'GPT-2'"):
                check(path, loaded, **how)
    with pytest.raises(InputError, match="Llama 3"):
        check(save_llmc(tmp_path / "b.bin", [5, 6], (20240801, 7), "<u4"), gpt2)

    local = save_datatrove(tmp_path / "b.ds", tmp_path / "ours/tokenizer.json")
    assert check(local, with_special(tmp_path / "renamed", "<other>"))
    with pytest.raises(InputError, match="another tokenizer"):
        check(local, with_special(tmp_path / "smaller", model=byte_level(300)))
    assert "cannot be compared" not in log.text
    assert check(save_datatrove(tmp_path / "c.ds", "nobody/nothing"), ours) and "cannot be compared" in log.text


def test_documents_are_not_cut_at_the_ids_of_a_tokenizer_that_nobody_named(tmp_path):
    np.save(tmp_path / "a.npy", [5, 2001, GPT2_EOT, 6])
    corpora, keys = [corpus_at(tmp_path / "a.npy", tokenizer())], {"model__vocab_size": 50304}
    check_tokenizer(corpora, tokenizer(), tiny(**keys), lenient=False)
    with pytest.raises(InputError, match=r"data\.document_masking needs the token"):
        check_tokenizer(corpora, tokenizer(), tiny(**keys, data__document_masking=True), lenient=False)


def test_a_job_on_token_files_alone_keeps_no_tokenizer_that_nobody_named(ours, tmp_path):
    np.save(tmp_path / "a.npy", [5, 6])
    corpus = corpus_at(tmp_path / "a.npy", tokenizer())
    assert check_tokenizer([corpus], tokenizer(), tiny(), lenient=False).files == {}
    assert check_tokenizer([corpus], ours, tiny(model__tokenizer_path="given"), lenient=False) is ours
    assert check_tokenizer([corpus], tokenizer(), tiny(), lenient=False, learned=True).files
    assert check_tokenizer([corpus, None], tokenizer(), tiny(), lenient=False).files


def test_lost_text_is_counted(tmp_path, log):
    lossy = with_special(tmp_path / "lossy", "<|im_start|>", "<|im_end|>", model=without_spaces())
    corpus = corpus_at(save_jsonl(tmp_path / "a.jsonl", ["a b c", "dé\n\nef"]), lossy, tmp_path)
    check_tokenizer([corpus], lossy, tiny(), lenient=False)
    assert "loses white space" in log.text and "lost 6 of the text's 12 bytes (50.00%)" in log.text
    assert bytes_per_token_byte(corpus, lossy) == 2
    first_window(lossy, tmp_path / "a.jsonl", tmp_path, data__streaming=True)
    assert "has read: The tokenizer has lost 6 of the text's 12 bytes" in log.text
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": said("user", "a b", "assistant", "c d e")}))
    manifest = prepare([str(tmp_path / "b.jsonl")], "text", with_template(lossy, "chatml"), tmp_path / "chats")
    assert (manifest.lost_bytes, manifest.text_bytes) == (2, 5)
    np.save(tmp_path / "a.npy", [5, 6])
    assert bytes_per_token_byte(corpus_at(tmp_path / "a.npy", lossy), lossy) is None


@pytest.mark.parametrize("name", ["olmoe_1b_7b", "qwen3_30b_a3b", "deepseek_v3_16b", "deepseek_v3_671b"])
def test_a_shipped_sparse_job_has_its_own_tokenizer(name):
    path = ROOT / "train_configs" / f"{name}.toml"
    model = load_config([f"--job.config_file={path}"]).model
    assert model.tokenizer_path != "./assets/tokenizer"
    assert f"--local_dir {model.tokenizer_path.removeprefix('./')}\n" in path.read_text()
    rows = resolve_shape(model).vocab_size
    assert vocabulary_note(model, resolve_shape(model, rows)) is None
    assert f"grows from {rows:,}" in vocabulary_note(model, resolve_shape(model, 200_000))


def test_a_job_notes_that_another_tokenizer_grows_its_vocabulary():
    config = load_config([f"--job.config_file={ROOT}/train_configs/olmoe_1b_7b.toml"])
    assert "grows from 50,304" in " ".join(check_recipe(config, 8, 128_256).notes())


def test_tokenize_reads_sample_as_training_does(text, tmp_path, monkeypatch):
    (module := tmp_path / "module.py").write_text(f'"""{"The value of a list. " * 5}"""')
    for user in ("tokens.preparation", "opening"):
        monkeypatch.setattr(f"torchtitan.data.{user}.sample_files", lambda *_: [module])
    monkeypatch.chdir(tmp_path)
    expected = open_corpus(SourceSpec(dataset="sample"), DataConfig(cache_dir="cache"), tokenizer(), 2256)
    assert command("tokenize", "sample", text, "--output", "out") == 0
    assert read_manifest(tmp_path / "out").documents == 1 + len(TEXTS)
    ids = np.fromfile("out/tokens.bin", "<u2")[: expected.size]
    assert ids.tolist() == expected.read([0], expected.size, documents=False).tokens[0].tolist()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith(".")}


@pytest.mark.parametrize("finished", [True, False])
def test_tokenize_replaces_other_tokens_only_with_overwrite(ours, text, tmp_path, capsys, finished):
    out, other = tmp_path / "out", save_jsonl(tmp_path / "b.jsonl", ["one", "two"])
    options = ["--output", out, "--tokenizer", tmp_path / "ours"]
    assert command("tokenize", text, *options) == 0
    if not finished:
        manifest = read_manifest(out)
        manifest.resume_at = type(manifest).model_fields["resume_at"].default
        (out / "tokens.manifest").write_text(manifest.model_dump_json())
    (out / "notes.md").write_text("mine")
    before = contents(out)
    for words in ([other, *options], [text, "--output", out], [text, *options, "--special-tokens"]):
        assert "--overwrite" in refusal(capsys, "tokenize", *words)
    assert "is empty" in refusal(capsys, "tokenize", save_jsonl(tmp_path / "c.jsonl", [""]), *options, "--overwrite")
    assert contents(out) == before
    assert command("tokenize", other, *options, "--overwrite", "--special-tokens", "<fim>") == 0
    assert (read_manifest(out).documents, read_manifest(out).rule.special_tokens) == (2, ("<fim>",))
    assert contents(out)["notes.md"] == b"mine"


def test_tokenizer_train_replaces_only_a_tokenizer_and_only_with_overwrite(ours, text, tmp_path, capsys):
    out = tmp_path / "ours"
    (out / "added_tokens.json").write_text('{"<more>": 900}')
    words, before = ["tokenizer", "train", text, "--vocab-size=262", "--output", out], contents(out)
    assert "--overwrite" in refusal(capsys, *words) and contents(out) == before
    assert command(*words, "--overwrite") == 0 and load_tokenizer(out).vocab_size == 262
    (out / "model.safetensors").touch()
    assert "holds model.safetensors" in refusal(capsys, *words, "--overwrite")
