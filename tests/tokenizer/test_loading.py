import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import tokenizer
from tests.helpers import ROOT, SHARED, needs_shared, run
from tests.tokenizer.kinds import save_hf
from torchtitan.data.documents.reader import TextChunk
from torchtitan.data.tokens.encoding import encode
from torchtitan.errors import InputError
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE, MAX_RUN, _pieces


def test_the_special_tokens_are_llama_3s():
    ids = tokenizer().special_ids
    assert (tokenizer().vocab_size, tokenizer().bos_id, tokenizer().eos_id) == (2256, 2000, 2001)
    names = ["reserved_special_token_0", "start_header_id", "end_header_id", "reserved_special_token_4", "eot_id"]
    assert [ids[f"<|{name}|>"] for name in names] == [2002, 2006, 2007, 2008, 2009]
    assert ids["<|reserved_special_token_250|>"] == 2255


@given(st.lists(st.text(st.characters(codec="utf-8")) | st.just("<|end_of_text|>")).map("".join))
def test_any_text_stays_text(text):
    ids = tokenizer().encode(text)
    assert tokenizer().decode(ids) == text
    assert max(ids, default=0) < 2000


@pytest.mark.parametrize("before", [0, 1, 12_499, 12_500, 30_001])
@pytest.mark.parametrize("letter", ["x", " "])
def test_a_long_run_is_cut_wherever_it_lies(before, letter):
    edge = "x" if letter == " " else " "
    text = ("a b" * before)[:before] + edge + letter * (MAX_RUN + 1) + edge
    assert [len(piece) for piece in _pieces(text)] == [before + 1 + MAX_RUN, 2]


@pytest.mark.parametrize(
    ("settings", "template", "expected"),
    [
        ({"bos_token": "<s>", "eos_token": {"content": "</s>"}}, "<s> $A", (0, 1, True)),
        ({"bos_token": "</s>", "eos_token": "</s>"}, None, (1, 1, False)),
        ({"bos_token": None, "eos_token": "</s>"}, None, (None, 1, False)),
        (None, "<s> $A </s>", (0, 1, True)),
        (None, None, (None, None, False)),
    ],
)
def test_bos_and_eos_come_from_the_configuration(tmp_path, settings, template, expected):
    loaded = load_tokenizer(save_hf(tmp_path, settings, template))
    assert (loaded.bos_id, loaded.eos_id, loaded.adds_bos) == expected
    text = "a </s> and a <s>, in a text longer than the saved truncation"
    assert {0, 1} & {*loaded.encode(text)} == {0, 1} - {*expected[:2]}
    assert loaded.decode(loaded.encode(text)) == text


def test_special_tokens_that_the_vocabulary_lacks_follow_it(tmp_path):
    size = load_tokenizer(save_hf(tmp_path)).vocab_size
    loaded = load_tokenizer(save_hf(tmp_path, {"bos_token": "<a>", "eos_token": "<z>"}))
    assert (loaded.bos_id, loaded.eos_id, loaded.vocab_size) == (size, size + 1, size + 2)
    assert max(loaded.encode("<a><z>")) < size


@needs_shared
def test_torchtitans_test_tokenizers():
    hf, plain = (load_tokenizer(SHARED / "tokenizers" / name) for name in ("small_hf", "small_tiktoken.model"))
    assert (hf.bos_id, hf.eos_id, plain.vocab_size) == (2002, 2003, 2256)


@pytest.mark.parametrize("kind", ["tiktoken", "hf"])
def test_a_long_document_has_the_tokens_of_the_whole(tmp_path, kind):
    loaded = load_tokenizer(save_hf(tmp_path)) if kind == "hf" else tokenizer()
    text = "returned " * (MAX_PIECE // 9 + 50)
    assert encode([TextChunk(text, False, False)], loaded).tokens.tolist() == loaded.encode(text)


def test_a_tiktoken_file_saved_on_windows_is_the_same(tmp_path):
    (tmp_path / "original").mkdir()
    (tmp_path / "original/tokenizer.model").write_text(DEFAULT_PATH.read_text(), "utf-8-sig", newline="\r\n")
    assert load_tokenizer(tmp_path).fingerprint == tokenizer().fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"YQ== 0\nnonsense\n", "line 2"),
        (b"YQ== 0\n", "256 single"),
        (b"{", "cannot read"),
        (b"\n\xff", "SentencePiece"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(tmp_path / "file")


def test_the_script_trains_a_file_that_loads(tmp_path):
    result = run([sys.executable, ROOT / "scripts/train_tokenizer.py", tmp_path / "small.model", "--ranks", 300])
    assert result.returncode == 0, result.stderr
    loaded = load_tokenizer(tmp_path / "small.model")
    assert loaded.vocab_size == 556
    assert len(loaded.encode(" the")) == 1
