"""What holds for every kind of tokenizer."""

import functools
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.foreign_models import TEXT, transformers
from tests.tokenizer.kinds import KINDS, of_kind, write
from torchtitan.tokenizer.export import for_transformers, stop_ids
from torchtitan.tokenizer.generation import UNFINISHED, IncrementalDecoder, continuation
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.token_names import TokenNames

each_kind = pytest.mark.parametrize("kind", KINDS)
texts = st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=12) | st.text("猫🎉é the\n", max_size=30)


@functools.cache
def names_of(kind):
    return TokenNames(of_kind(kind))


@functools.cache
def sizes_of(kind):
    return names_of(kind).sizes_in_bytes()


def in_pieces(tokenizer, prompt, new):
    decoder = IncrementalDecoder(tokenizer, prompt)
    return [*map(decoder.add, new), decoder.finish()]


@each_kind
@settings(max_examples=60)
@given(text=texts, data=st.data())
def test_a_text_decodes_in_pieces_wherever_its_prompt_ends(kind, text, data):
    tokenizer = of_kind(kind)
    ids = tokenizer.encode(text)
    ends = [end for end in range(len(ids) + 1) if text.startswith(tokenizer.decode(ids[:end]))]
    end = data.draw(st.sampled_from([end for end in ends if not end or UNFINISHED not in tokenizer.decode(ids[:end])]))
    assert tokenizer.decode(ids[:end]) + "".join(in_pieces(tokenizer, ids[:end], ids[end:])) == tokenizer.decode(ids)


@each_kind
@settings(max_examples=60)
@given(prompt=texts, data=st.data())
def test_any_tokens_decode_in_pieces_as_they_do_at_once(kind, prompt, data):
    """Broken bytes among them too. With byte fallback, one of those spoils its whole run."""
    tokenizer = of_kind(kind)
    cat = tokenizer.encode("猫")[-3:]
    runs = st.integers(0, tokenizer.vocab_size - 1).map(lambda token: [token]) | texts.map(tokenizer.encode)
    runs = st.lists(st.sampled_from([cat, cat[:1], cat[1:]]) | runs, min_size=2, max_size=8)
    new = [token for run in data.draw(runs) for token in run]
    before = tokenizer.encode(prompt)
    assert "".join(in_pieces(tokenizer, [], new)) == tokenizer.decode(new)
    assert "".join(in_pieces(tokenizer, before, new)) == continuation(tokenizer, before, new)
    if tokenizer.decode(before + new).startswith(head := tokenizer.decode(before)):
        assert head + continuation(tokenizer, before, new) == tokenizer.decode(before + new)


@each_kind
@settings(max_examples=60)
@given(text=texts)
def test_the_tokens_of_a_text_have_its_bytes(kind, text):
    tokenizer, sizes = of_kind(kind), sizes_of(kind)
    before, ids = tokenizer.encode("a"), tokenizer.encode(f"a {text}")
    added = len(tokenizer.decode(ids).encode()) - 1
    assert sum(sizes[token] for token in ids) - sum(sizes[token] for token in before) == added
    assert not any(sizes[token] for token in tokenizer.special_ids.values())


def test_characters_that_are_spelled_in_bytes_follow_a_long_run_of_bytes():
    tokenizer = of_kind("llama 2")
    prompt = tokenizer.encode("猫猫猫")
    cat, word = prompt[-3:], tokenizer.encode("the")
    assert continuation(tokenizer, prompt, cat * 2) == "猫猫"
    assert continuation(tokenizer, prompt, cat + cat[:1]) == tokenizer.decode(cat + cat[:1]) == UNFINISHED * 4
    assert "".join(in_pieces(tokenizer, word, cat + cat[:1])) == UNFINISHED * 4
    assert [*filter(None, in_pieces(tokenizer, prompt, cat + word + word))] == ["猫 the", " the"]


@each_kind
def test_every_token_is_named_by_its_text_and_by_its_spelling(kind):
    tokenizer, names = of_kind(kind), names_of(kind)
    before = tokenizer.encode("x")
    for spelling, token in tokenizer.vocabulary().items():
        text = continuation(tokenizer, before, [token])
        assert token in (found := names.ids_of(text))
        assert {continuation(tokenizer, before, [each]) for each in found} == {text}
        assert names.ids_of(spelling)
    assert names.ids_of("no such token") == []


@each_kind
def test_every_byte_is_named(kind):
    tokenizer, names = of_kind(kind), names_of(kind)
    cat = [token for byte in "猫".encode() for token in names.ids_of(f"<0x{byte:02X}>")]
    assert len(cat) == 3 and tokenizer.decode(cat) == "猫"
    assert names.ids_of(b"\xe7".decode(errors="surrogateescape")) == cat[:1]
    assert len({token for byte in range(256) for token in names.ids_of(f"<0x{byte:02x}>")}) == 256


def test_a_name_gives_each_token_that_reads_so_and_no_other():
    vocabulary, names = of_kind("llama 2").vocabulary(), names_of("llama 2")
    assert names.ids_of("a") == [vocabulary["<0x61>"], vocabulary["a"]]
    assert names.ids_of("\n") == [vocabulary["<0x0A>"]]
    assert names.ids_of(" the") == names.ids_of("▁the") == [vocabulary["▁the"]]


@pytest.fixture(scope="module", params=KINDS)
def exported(request, tmp_path_factory):
    ours = of_kind(request.param)
    folder = write(tmp_path_factory.mktemp("export"), for_transformers(ours))
    return ours, load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


@settings(max_examples=30)
@given(text=texts)
def test_an_export_encodes_and_decodes_as_its_source(exported, text):
    ours, again, theirs = exported
    ids = ours.encode(text := f"{text}<think>{TEXT}")
    assert theirs.encode(text) == [ours.bos_id] * ours.adds_bos + ids and again.encode(text) == ids
    assert theirs.decode(ids) == ours.decode(ids)
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eos_id)


def test_an_export_is_known_to_give_the_same_ids(exported):
    ours, again, _ = exported
    assert again.fingerprint != ours.fingerprint and again.gives_same_ids(ours)
    assert sum(again.gives_same_ids(of_kind(kind)) for kind in KINDS) == 1


def test_the_digests_that_token_folders_store_never_change():
    assert load_tokenizer().fingerprint == "0f5a7b38af94ac3a88ca09e6f633a087"
    assert load_tokenizer().vocabulary_digest == "b58b8adc45553009690d23a82bcb456c"


@each_kind
def test_a_pickled_tokenizer_keeps_special_names_as_text(kind):
    text = "</s><|end_of_text|>"
    assert pickle.loads(pickle.dumps(of_kind(kind))).encode(text) == of_kind(kind).encode(text)


def test_llama_31s_rope_brings_its_special_tokens():
    plain, newer = load_tokenizer().for_rope("none"), load_tokenizer().for_rope("llama3")
    names = ["finetune_right_pad_id", "reserved_special_token_2", "eom_id", "eot_id", "python_tag"]
    assert [newer.special_ids[f"<|{name}|>"] for name in names] == [2004, 2005, 2008, 2009, 2010]
    assert newer.decode([2011, 2255]) == "<|reserved_special_token_3|><|reserved_special_token_247|>"
    assert (stop_ids(plain), stop_ids(newer)) == ([2001, 2009], [2001, 2008, 2009])
    assert newer.files == plain.files and "<|eom_id|>" not in plain.special_ids
