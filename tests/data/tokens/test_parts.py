"""`tokenize --part`: the parts are the tokens of a single run, and only a whole set of them trains."""

import itertools
import shutil
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corpora import documents, open_tokens, save_jsonl, tokenizer, tokens_of
from tests.helpers import ROOT, assert_refused, started, torchtitan
from torchtitan.data.tokens import folder_writer
from torchtitan.data.tokens.parts import CorpusPart, share_of
from torchtitan.data.tokens.preparation import prepare
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError
from torchtitan.tokenizer.loading import load_tokenizer

DOCS = documents(90)
ENDS = [0, 40, 45, 50, 70, 90]


@pytest.fixture
def inputs(tmp_path):
    for number, (low, high) in enumerate(itertools.pairwise(ENDS)):
        save_jsonl(tmp_path / f"in/{number}.jsonl", DOCS[low:high])
    return tmp_path / "in"


def run(inputs, output, count, indexes=None, loaded=None):
    for index in reversed(range(count)) if indexes is None else indexes:
        prepare([str(inputs)], "text", loaded or tokenizer(), output, part=CorpusPart(index=index, count=count))
    return output


def everything(corpus):
    tokens, opens, _ = corpus.read([0], corpus.size, documents=True)
    return tokens[0].tolist(), opens[0].tolist(), corpus.fingerprint, corpus.origins(0, corpus.size)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=7), st.integers(1, 4))
def test_the_shares_cover_the_files_and_the_largest_is_the_least(sizes, count):
    shares = [range(len(sizes))[share_of(sizes, index, count)] for index in range(count)]
    assert [*itertools.chain(*shares)] == [*range(len(sizes))]
    assert all(shares) or count > len(sizes)
    cuts = itertools.combinations_with_replacement(range(len(sizes) + 1), count - 1)
    least = min(max(sum(sizes[low:high]) for low, high in itertools.pairwise([0, *cut, None])) for cut in cuts)
    assert max(sum(sizes[file] for file in share) for share in shares) == least


@pytest.mark.parametrize("count", [1, 3, 12])
def test_the_parts_are_the_tokens_of_one_run(inputs, tmp_path, count, log):
    whole = everything(open_tokens(inputs, tmp_path / "cache"))
    assert whole[0] == tokens_of(DOCS)
    assert everything(open_tokens(run(inputs, inputs / "out", count))) == whole
    assert ("0.jsonl is more than two parts' share" in log.text) == (count == 12)


def test_missing_and_unfinished_parts_are_named(inputs, tmp_path, monkeypatch):
    output, encode = run(inputs, tmp_path / "out", 4, [1, 3]), folder_writer.encode
    for location in (output, output / "part-*"):
        with pytest.raises(InputError, match=r"missing part-00000-of-00004, part-00002-of-00004\. .* --part 0/4"):
            open_tokens(location)
    assert open_tokens(output / "part-00003-of-00004").size == len(tokens_of(DOCS[70:]))

    def interrupted(pieces, loaded):
        if pieces and pieces[0].text == DOCS[20]:
            raise KeyboardInterrupt
        return encode(pieces, loaded)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name, value in {"_SAVE_SECONDS": 0, "_BATCH_RECORDS": 10, "encode": interrupted}.items():
            patch.setattr(folder_writer, name, value)
        run(inputs, output, 4, [2, 0])
    assert folder_writer.read_manifest(output / "part-00000-of-00004").documents == 20
    with pytest.raises(InputError, match="part-00000-of-00004 is unfinished"):
        open_tokens(output)
    assert everything(open_tokens(run(inputs, output, 4)))[0] == tokens_of(DOCS)


def test_a_mended_file_costs_only_its_own_part(inputs, tmp_path, monkeypatch):
    output, encode, seen = tmp_path / "out", folder_writer.encode, []
    (inputs / "4.jsonl").write_text((inputs / "4.jsonl").read_text() + "{")
    with pytest.raises(InputError, match=r"4\.jsonl, line 21"):
        run(inputs, output, 3, [0, 1, 2])
    save_jsonl(inputs / "4.jsonl", DOCS[70:])
    run(inputs, output, 3, [2])
    with pytest.raises(InputError, match="part-00002-of-00003 does not belong with"):
        open_tokens(output)
    monkeypatch.setattr(folder_writer, "encode", lambda pieces, loaded: seen.extend(pieces) or encode(pieces, loaded))
    assert everything(open_tokens(run(inputs, output, 3)))[0] == tokens_of(DOCS)
    assert not seen


def test_parts_that_do_not_belong_together(inputs, tmp_path):
    output = run(inputs, tmp_path / "out", 3, [0, 2])
    run(inputs, output, 3, [1], load_tokenizer(ROOT / "tests/stored/v2/bytes.model"))
    with pytest.raises(InputError, match="part-00001-of-00003 does not belong with"):
        open_tokens(output)
    with pytest.raises(InputError, match="holds other files, such as part-00000-of-00003"):
        run(inputs, output, 2)
    with pytest.raises(InputError, match="holds other files"):
        prepare([str(inputs)], "text", tokenizer(), output)
    output = run(inputs, tmp_path / "twice", 2)
    shutil.copytree(output / "part-00001-of-00002", output / "spare")
    with pytest.raises(InputError, match="are both part 1 of 2"):
        open_tokens(output)


def test_the_stored_parts_open():
    stored = ROOT / "tests/stored/v2"
    corpus = open_tokens(stored / "parts", loaded=(loaded := load_tokenizer(stored / "bytes.model")))
    texts = ["one", "two", "three"]
    expected = [token for text in texts for token in (loaded.bos_id, *text.encode(), loaded.eos_id)]
    assert everything(corpus)[::3] == (expected, [Origin("a.jsonl", 1), Origin("a.jsonl", 3), Origin("b.txt", 1)])
    assert [file.manifest.vocabulary for file in corpus.files] == [loaded.vocabulary_digest] * 2


@pytest.mark.slow
def test_the_parts_run_at_once(inputs, tmp_path):
    words = [sys.executable, "-m", "torchtitan", "tokenize", inputs, "--output", tmp_path / "out", "--part"]
    with started([*words, "0/3"]) as first, started([*words, "1/3"]) as second, started([*words, "2/3"]) as third:
        assert [process.wait(120) for process in (first, second, third)] == [0, 0, 0]
        assert "part-00002-of-00003 has" in third.stdout.read()
    assert everything(open_tokens(tmp_path / "out"))[0] == tokens_of(DOCS)
    assert_refused(torchtitan(*words[3:], "3/3"), "from 0 to N - 1")
