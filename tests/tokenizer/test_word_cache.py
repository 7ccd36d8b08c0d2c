"""The word cache gives the ids and the masks that the library and its offsets give."""

import functools
import itertools
import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

from tests.chats import said
from tests.tokenizer.kinds import byte_level, sentencepiece, without_spaces
from torchtitan.tokenizer import word_cache
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import tokenizer_from
from torchtitan.tokenizer.word_cache import ASCII_PATTERNS, word_cache_for

PARTS = [*"aZs019'.(_ \n\r\t\x0b\x1c\x7f", *"é猫🙂²٣ſ\xa0\x85\u180e\u2028\u0301", "  ", " ", "'s", "'LL", "'re", "1234"]
PARTS += ["<a>", "<a>b", "<a b>", "<▁é>"]
TAGGED = (
    "{% for m in messages %}{{ m.role }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
each_split = pytest.mark.parametrize("steps", ASCII_PATTERNS, ids=["gpt2", "smollm2", "llama3", "qwen2", "qwen3.5"])


def texts(count, parts=PARTS):
    draw = random.Random(0)
    return ["".join(draw.choices(parts, k=draw.randint(1, 20))) for _ in range(count)]


@functools.cache
def unsplit():
    """Its merges cross every kind of boundary, so a text that is split wrongly gets other ids."""
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    library.train_from_iterator(texts(1500), trainer)
    library.add_tokens([AddedToken(name, normalized=False) for name in PARTS[-4:]])
    library.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return library.to_str()


def library_with(steps=("bytes and words",), normalizer=None):
    named = {
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "bytes and words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "a space, bytes and words": pre_tokenizers.ByteLevel(add_prefix_space=True),
        "single digits": pre_tokenizers.Digits(individual_digits=True),
    }
    library = tokenizers.Tokenizer.from_str(unsplit())
    parts = [named.get(step) or pre_tokenizers.Split(tokenizers.Regex(step), "isolated") for step in steps]
    library.pre_tokenizer = pre_tokenizers.Sequence(parts) if len(parts) > 1 else parts[0]
    if normalizer:
        library.normalizer = normalizer
    return library


def assert_same_conversations(library, template, contents, threads=1):
    tokenizer = with_template(tokenizer_from({"tokenizer.json": library.to_str()}), template)
    chat, reference = ChatEncoder(tokenizer), ChatEncoder(tokenizer)
    reference._word_cache = None
    assert chat._word_cache
    for first, second in itertools.pairwise(contents):
        conversation = {"messages": said("user", first, "assistant", second, "user", second, "assistant", first)}
        found, expected = chat.encode(conversation, threads), reference.encode(conversation)
        assert (found.ids, found.masked.tolist()) == (expected.ids, expected.masked.tolist()), conversation


@each_split
def test_a_text_gets_the_librarys_ids(steps):
    library = library_with(steps)
    cache = word_cache_for(library)
    for text in [*texts(1000), *texts(1000, [*filter(str.isascii, PARTS)]), *(f"a{chr(at)}  1" for at in range(256))]:
        assert cache.encode(text).ids.tolist() == library.encode(text).ids, text


@each_split
@pytest.mark.parametrize(("template", "threads"), [("chatml", 1), (TAGGED, 1), (TAGGED, 16)], ids=["1", "2", "3"])
def test_a_conversation_gets_the_mask_that_offsets_give(steps, template, threads):
    assert_same_conversations(library_with(steps), template, texts(60), threads)


def test_a_text_that_nfc_changes_keeps_its_mask():
    parts = [*"ae猫é ", "\u0301", "\u0323", "\u212b", "\uf900", "\u1100", "\u1161"]
    assert_same_conversations(library_with(normalizer=normalizers.NFC()), TAGGED, texts(200, parts) + texts(100))


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_an_added_token_that_depends_on_its_neighbours_is_left_to_the_library(flag):
    library = library_with()
    library.add_tokens([AddedToken("s<a", **{"normalized": False, flag: True})])
    assert word_cache_for(library).encode("a s<a> b") is None
    assert_same_conversations(library, "chatml", texts(60))


def test_an_added_token_is_recognised_in_the_form_that_nfc_gives_it():
    library = library_with(normalizer=normalizers.NFC())
    library.add_tokens([AddedToken("e\u0301 a", normalized=True)])
    assert_same_conversations(library, "chatml", ["é a", "a é a"])


def test_a_vocabulary_that_lacks_a_byte_keeps_its_mask():
    document = json.loads(library_with().to_str())
    vocabulary, merges = document["model"]["vocab"], document["model"]["merges"]
    document["model"]["vocab"] = {"Ā" * 99 if name == "Z" else name: token for name, token in vocabulary.items()}
    document["model"]["merges"] = [pair for pair in merges if "Z" not in "".join(pair)]
    assert_same_conversations(tokenizers.Tokenizer.from_str(json.dumps(document)), TAGGED, texts(100))


def test_other_tokenizers_have_no_word_cache():
    shares_an_id = library_with()
    shares_an_id.add_tokens(["é"])
    others = [sentencepiece(), without_spaces(), byte_level(unk_token="<s>"), shares_an_id]
    others += [library_with(steps) for steps in (["a space, bytes and words"], ["bytes"], [r"\w+ ?", "bytes"])]
    assert not any(map(word_cache_for, [*others, library_with(normalizer=normalizers.Lowercase())]))


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 20)
    cache = word_cache_for(library := library_with())
    for text in [*texts(50), "a" * 100]:
        assert cache.encode(text).ids.tolist() == library.encode(text).ids
        assert len(cache._word_ids) <= 20 and "a" * 100 not in cache._word_ids
