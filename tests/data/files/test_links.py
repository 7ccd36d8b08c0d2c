"""A file that links reach twice counts once."""

import pytest

from tests.data.corpora import documents, open_tokens, save_jsonl, tokenizer, tokens_of
from torchtitan.data.files.listing import find_files
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import InputError

DOCS = documents(9)


@pytest.fixture
def data(tmp_path):
    save_jsonl(tmp_path / "data/m.jsonl", DOCS[:4])
    save_jsonl(tmp_path / "data/sub/n.jsonl", DOCS[4:])
    return tmp_path / "data"


@pytest.mark.parametrize("pattern", ["", "/**", "/**/*.jsonl"])
@pytest.mark.parametrize(
    "links",
    [{"alias": "sub"}, {"sub/up": ".."}, {"a.jsonl": "sub/n.jsonl"}, {f"sub/{n}": ".." for n in range(20)}],
    ids=["folder", "cycle", "file", "cycles"],
)
def test_a_link_changes_neither_the_files_nor_their_order(data, pattern, links, log):
    for name, target in links.items():
        (data / name).symlink_to(target)
    assert find_files(f"{data}{pattern}") == [data / "m.jsonl", data / "sub/n.jsonl"]
    assert log.text.count("data.keep_duplicate_files") == 1


def test_hard_links_and_several_inputs(data, tmp_path):
    (data / "z.jsonl").hardlink_to(data / "m.jsonl")
    (tmp_path / "alias").symlink_to(data)
    assert prepare([str(data), str(tmp_path / "alias")], "text", tokenizer(), tmp_path / "out").documents == 9


def test_links_to_other_files_are_followed(data, tmp_path, log):
    (tmp_path / "view").mkdir()
    (tmp_path / "view/a").symlink_to(data / "sub")
    (tmp_path / "view/b.jsonl").symlink_to(data / "m.jsonl")
    assert find_files(str(tmp_path / "view")) == [tmp_path / "view/a/n.jsonl", tmp_path / "view/b.jsonl"]
    assert not log.text


def test_a_run_that_began_with_duplicates_can_keep_them(data, tmp_path):
    (data / "alias").symlink_to("sub")
    corpus = open_tokens(data, tmp_path / "cache", keep_duplicate_files=True)
    assert corpus.read([0], corpus.size, documents=False).tokens[0].tolist() == tokens_of(DOCS[4:] + DOCS)
    (data / "sub/up").symlink_to("..")
    with pytest.raises(InputError, match="more than 1,000 ways"):
        open_tokens(data, keep_duplicate_files=True)
