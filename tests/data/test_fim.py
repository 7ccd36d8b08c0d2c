"""Fill-in-the-middle: the parts put back in order give the document, on every path by which text is read."""

import functools
import json
import random
import signal

import numpy as np
import pytest
import tokenizers

from tests.checkpoint.disturbances import signal_during
from tests.data.corpora import BOS, EOS, Reader, documents, on_text, save_jsonl, sources, tokenizer, tokens_of
from tests.helpers import curve, tiny
from tests.jobs import assert_identical, attempt, finish, refusal, tensors_at
from torchtitan.commands.main import run
from torchtitan.data.documents.reader import TextChunk
from torchtitan.data.fim.rearranger import Rearranger
from torchtitan.data.fim.settings import FimSettings, fim_notes
from torchtitan.data.opening import open_corpus
from torchtitan.data.spec import held_out_sources, training_sources
from torchtitan.data.tokens.encoding import encode_rearranged
from torchtitan.errors import InputError, RunError
from torchtitan.tokenizer.fim_markers import USUAL_MARKERS, find_markers
from torchtitan.tokenizer.hugging_face import HuggingFace
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.rule import TextRule
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE
from torchtitan.training.preview import preview_step

RESERVED = [f"<|reserved_special_token_{number}|>" for number in (0, 1, 2)]
MARKERS = [2002, 2003, 2004]
FIM = {"data__fim_rate": 0.5, "data__fim_markers": ",".join(RESERVED)}
FLAGS = ["--fim-rate=0.5", f"--fim-markers={','.join(RESERVED)}", "--seed=7"]
CODE_LLAMA = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
DEEPSEEK = ["<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"]


def made_up(names, special=True, sentencepiece=False):
    """A tokenizer of single bytes with those added tokens. As SentencePiece, it puts a space before a text."""
    if sentencepiece:
        pieces = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]
        model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True)
        made, change, read = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
        made.normalizer = change.Sequence([change.Prepend("▁"), change.Replace(" ", "▁")])
        made.decoder = read.Sequence([read.Replace("▁", " "), read.ByteFallback(), read.Fuse()])
    else:
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        made = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
        made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    made.add_tokens([tokenizers.AddedToken(name, special=special, normalized=False) for name in names])
    config = json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
    return HuggingFace({"tokenizer.json": made.to_str(), "tokenizer_config.json": config}, "").with_rule(TextRule())


def rearrange(texts, loaded=None, rate=1.0, suffix_first=0.5, span=4096, seed=7):
    names, loaded = None if loaded else RESERVED, loaded or tokenizer()
    fim = Rearranger(FimSettings(rate, suffix_first, span, seed), loaded, names, loaded.vocab_size)
    encoded = encode_rearranged([TextChunk(text) for text in texts], loaded, fim)
    return [ids.tolist() for ids in np.split(encoded.tokens, encoded.starts[1:])]


def spans_of(ids, markers=MARKERS, ends=(BOS, EOS)):
    """Returns the ids between each BOS and EOS, as they are or else as the three parts after the markers."""
    assert ids[0] == ends[0] and ids[-1] == ends[1]
    found = []
    for span in np.split(np.array(ids), np.flatnonzero(np.array(ids) == ends[0])[1:]):
        assert span[-1] == ends[1]
        span = span[1:-1].tolist()
        if not (present := [token for token in span if token in markers]):
            found.append([span])
            continue
        assert present == markers and span[0] == markers[0]
        suffix, middle = span.index(markers[1]), span.index(markers[2])
        assert len(markers) == 3 or span.pop() == markers[3]
        found.append([span[1:suffix], span[middle + 1 :], span[suffix + 1 : middle]])
    return found


def restored(ids):
    """Each part is decoded alone, which a cut inside a character would spoil."""
    return "".join(tokenizer().decode(part) for span in spans_of(ids) for part in span)


def awkward_texts(count, extra=()):
    chance = random.Random(0)
    bits = ["a", "list", " ", "  ", "\n", "\r\n", "\t", "é", "日本語", "🙂", "e\u0301", "<", ">", "|", *extra]
    return ["".join(chance.choices(bits, k=chance.choice([1, 2, 5, 40, 600]))) for _ in range(count)]


def corpus_of(specs=training_sources, **changes):
    config = tiny(**on_text(**changes))
    (spec,) = found.values() if isinstance(found := specs(config), dict) else found
    corpus = open_corpus(spec, config.data, tokenizer(), 2256)
    tokens = corpus.read([0], corpus.size, documents=False).tokens[0]
    return [ids.tolist() for ids in np.split(tokens, corpus.document_starts(0, corpus.size)[1:])]


@pytest.mark.parametrize(("rate", "span"), [(1.0, 4096), (1.0, 16), (0.5, 16), (0.5, 100)])
def test_the_parts_in_order_give_the_document(rate, span):
    texts = awkward_texts(80, [*RESERVED, "<|end_of_text|>"])
    assert [restored(ids) for ids in rearrange(texts, rate=rate, span=span)] == texts


def test_the_shares_are_as_asked_and_the_other_documents_are_untouched():
    texts = documents(3000, words=(30, 40))
    found = rearrange(texts, rate=0.3, suffix_first=0.8)
    moved = [spans_of(ids)[0] for ids in found if ids[1] == MARKERS[0]]
    assert len(moved) / len(texts) == pytest.approx(0.3, abs=0.03)
    assert np.mean([not prefix for prefix, _, _ in moved]) == pytest.approx(0.8, abs=0.04)
    assert all(ids == tokens_of([text]) for ids, text in zip(found, texts, strict=True) if ids[1] != MARKERS[0])


def test_both_orders_have_the_same_three_parts_which_are_a_third_each():
    texts, (pre, suf, mid), sizes = documents(600, words=(30, 40)), MARKERS, []
    for text, psm, spm in zip(texts, rearrange(texts, suffix_first=0), rearrange(texts, suffix_first=1), strict=True):
        ((prefix, middle, suffix),) = spans_of(psm)
        assert psm == [BOS, pre, *prefix, suf, *suffix, mid, *middle, EOS]
        assert spm == [BOS, pre, suf, *suffix, mid, *prefix, *middle, EOS]
        sizes.append([len(tokenizer().decode(part)) / len(text) for part in (prefix, middle, suffix)])
    np.testing.assert_allclose(np.mean(sizes, axis=0), 1 / 3, atol=0.03)


def test_a_document_depends_on_the_seed_and_on_no_other_document():
    texts = documents(50)
    assert rearrange(texts, rate=0.5) == rearrange(texts[::-1], rate=0.5)[::-1] != rearrange(texts, rate=0.5, seed=8)


@pytest.mark.parametrize(
    ("names", "special"),
    [
        (USUAL_MARKERS, False),  # Qwen's and DeepSeek's are not marked as special, so any text gives their ids
        (DEEPSEEK, False),
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], True),
        (["<fim-prefix>", "<fim-suffix>", "<fim-middle>"], True),
        (["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"], False),
    ],
)
def test_known_markers_are_found_and_text_that_spells_one_stays_text(names, special):
    loaded = made_up(names[::-1], special)
    markers, texts = [loaded.vocabulary()[name] for name in names], awkward_texts(60, names)
    assert loaded.encode(names[0]) == markers[:1]  # as a prompt needs
    for text, ids in zip(texts, rearrange(texts, loaded, rate=0.5), strict=True):
        spans = spans_of(ids, markers, (loaded.bos_id, loaded.eos_id))
        assert "".join(loaded.decode(part) for span in spans for part in span) == text


def test_code_llama_gets_its_end_marker_and_no_space_before_a_suffix_or_a_middle():
    loaded, texts = made_up(CODE_LLAMA, sentencepiece=True), awkward_texts(60, [" <PRE>", "<MID>"])
    markers = [loaded.vocabulary()[name] for name in CODE_LLAMA]
    for text, ids in zip(texts, rearrange(texts, loaded, suffix_first=0, span=2**14), strict=True):
        ((prefix, middle, suffix),) = spans_of(ids, markers, (loaded.bos_id, loaded.eos_id))
        assert loaded.decode(prefix + middle + suffix) == " " * bool(prefix) + text


@pytest.mark.parametrize("special", [True, False])
def test_no_cut_divides_another_added_token(special):
    loaded = made_up([*USUAL_MARKERS, "<think>"], special)
    texts = [f"{number}" + "<think>" * 9 for number in range(30)]
    assert {ids.count(loaded.vocabulary()["<think>"]) for ids in rearrange(texts, loaded, span=16)} == {9}


def test_a_long_file_gets_its_share_in_short_spans_as_a_record_of_the_same_text_does(tmp_path):
    text = "\n".join(documents(12_000))
    assert len(text) > MAX_PIECE
    (tmp_path / "long.txt").write_text(text)
    (ids,) = corpus_of(data=tmp_path / "long.txt", data__fim_span=200, **FIM)
    assert [ids] == corpus_of(data=save_jsonl(tmp_path / "long.jsonl", [text]), data__fim_span=200, **FIM)
    assert restored(ids) == text
    moved = ["".join(map(tokenizer().decode, span)) for span in spans_of(ids) if len(span) == 3]
    assert max(map(len, moved)) <= 200 and np.mean([each.endswith("\n") for each in moved]) > 0.99
    assert sum(map(len, moved)) / len(text) == pytest.approx(0.5, abs=0.12)

    # A stream that resumes within the file, before and after the end of its first chunk.
    job = {"data": tmp_path / "long.txt", "data__streaming": True, "data__fim_span": 200, "seq_len": 1500, **FIM}
    reader, streamed = Reader(**job), []
    while len(streamed) < len(ids):
        state, reader = reader.state(), Reader(**job)
        reader.mixture.restore(state)
        streamed += reader.steps(3).ravel().tolist()
    assert streamed[: len(ids)] == ids


@pytest.fixture
def files(tmp_path):
    texts = documents(300)
    for number in range(3):
        save_jsonl(tmp_path / "text" / f"{number}.jsonl", texts[100 * number : 100 * (number + 1)])
    return tmp_path / "text"


def test_the_cache_a_stream_and_tokenize_agree(files, tmp_path):
    expected = rearrange(documents(300), rate=0.5)
    assert corpus_of(data=files, **FIM) == expected
    streamed = Reader(data=files, data__streaming=True, data__shuffle=False, **FIM).steps(8).ravel().tolist()
    assert streamed == [token for ids in expected for token in ids][: len(streamed)]
    assert run(["tokenize", str(files), f"--output={tmp_path / 'whole'}", *FLAGS]) == 0
    for part in ("1/2", "0/2"):
        assert run(["tokenize", str(files), f"--output={tmp_path / 'parts'}", f"--part={part}", *FLAGS]) == 0
    assert corpus_of(data=tmp_path / "whole") == corpus_of(data=tmp_path / "parts", seed=8, **FIM) == expected

    with pytest.raises(InputError, match=r"fim_rate 0\.5.*not what this job asks for"):
        Reader(data=tmp_path / "whole", data__fim_suffix_first=1, **FIM)
    with pytest.raises(InputError, match=r"validation\.split would hold out text that is not plain"):
        Reader(data=tmp_path / "whole", validation__split=0.1)
    again = ["tokenize", str(files), f"--output={tmp_path / 'parts'}", "--part=0/2", *FLAGS, "--seed=8"]
    assert run(again) == 2 and run([*again, "--overwrite"]) == 0
    with pytest.raises(InputError, match="does not belong with"):
        Reader(data=tmp_path / "parts")


@pytest.mark.parametrize("streaming", [False, True])
def test_each_setting_is_in_the_fingerprint(files, streaming):
    others = [{"data__fim_rate": 0.7}, {"data__fim_suffix_first": 0.1}, {"data__fim_span": 20}, {"seed": 8}]
    others += [{}, {"data__fim_rate": 0}, {"data__fim_markers": ",".join(RESERVED[::-1])}]
    found = [Reader(data=files, data__streaming=streaming, **FIM | each).mixture.fingerprint for each in others]
    assert len(set(found)) == len(found)
    assert found[-2] == Reader(data=files, data__streaming=streaming).mixture.fingerprint


def test_held_out_text_is_the_same_and_plain(files, tmp_path):
    (files / "long.txt").write_text("\n".join(documents(400, "long")))
    job = {"data": files, "validation__split": 0.2}
    assert corpus_of(held_out_sources, **job, **FIM) == corpus_of(held_out_sources, **job)
    trained = corpus_of(**job, **FIM)
    assert [*map(restored, trained)] == [*map(restored, corpus_of(**job))] and trained != corpus_of(**job)
    named = {"data": files, "validation__dataset_path": save_jsonl(tmp_path / "held.jsonl", documents(20, "held"))}
    assert corpus_of(held_out_sources, **named, **FIM) == [tokens_of([text]) for text in documents(20, "held")]


def test_a_source_has_its_own_settings_and_data_show_shows_them(files, tmp_path):
    entries = [{"path": files / "0.jsonl", "name": "code", "fim_rate": 1, "fim_suffix_first": 1}]
    entries.append({"path": files / "1.jsonl", "name": "prose", "fim_rate": 0})
    config = tiny(**on_text(data__sources=sources(*entries), dump=tmp_path / "run", seq_len=80, **FIM))
    for sample in preview_step(config, 1, 1).samples:
        assert (RESERVED[0] + RESERVED[1] in sample.text) == (RESERVED[2] in sample.text) == (sample.source == "code")


@pytest.mark.parametrize("streaming", [False, True])
def test_what_cannot_be_rearranged_is_refused(files, tmp_path, streaming):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    np.save(tmp_path / "ids.npy", np.arange(1000, dtype=np.uint16))
    assert run(["tokenize", str(files), f"--output={tmp_path / 'plain'}"]) == 0
    assert run(["tokenize", str(chats), f"--output={tmp_path / 'out'}", "--chat-template=chatml", *FLAGS]) == 2
    for path, kind in ((chats, "conversations"), (tmp_path / "ids.npy", "tokens"), (tmp_path / "plain", "tokens")):
        with pytest.raises(InputError, match=rf"holds {kind}, which .* data\.sources\[1\]\.fim_rate = 0"):
            Reader(data__sources=sources({"path": files}, {"path": path}), data__streaming=streaming, **FIM)
    with pytest.raises(InputError, match=r"no markers for fill-in-the-middle.*data\.fim_rate"):
        Reader(data=files, data__streaming=streaming, data__fim_rate=0.5)


@pytest.mark.parametrize(
    ("names", "rows", "said"),
    [
        (RESERVED[:2], 2256, "three different tokens"),
        ([*RESERVED[:2], RESERVED[0]], 2256, "three different tokens"),
        ([*RESERVED[:2], "the"], 2256, "not a special token"),
        ([*RESERVED[:2], "<|end_of_text|>"], 2256, "already frames"),
        (RESERVED, 2004, "past the 2,004 rows"),
    ],
)
def test_unusable_markers_are_refused(names, rows, said):
    with pytest.raises(InputError, match=said):
        find_markers(tokenizer(), names, rows)


def test_a_trained_tokenizer_can_have_the_markers(files, tmp_path):
    assert run(["tokenizer", "train", str(files), "--vocab-size=280", "--fim", f"--output={tmp_path / 'made'}"]) == 0
    assert find_markers(load_tokenizer(tmp_path / "made"), None, 280) == [
        *zip(USUAL_MARKERS, (277, 278, 279), strict=True)
    ]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"data__fim_rate": 0.5, "dataset": "synthetic"}, "data.fim_rate: no effect"),
        ({"data__fim_suffix_first": 1}, "data.fim_suffix_first: no effect"),
        ({"data__sources": sources({"path": "a", "fim_span": 99})}, "data.sources[0].fim_span: no effect"),
        ({"data__sources": sources({"path": "a", "fim_rate": 1}), **FIM}, "data.fim_rate: no effect"),
        ({"data__fim_span": 9000, **FIM}, "Try data.fim_span = 4096"),
        ({"data__sources": sources({"path": "a"}, {"path": "b", "fim_rate": 0}), **FIM}, None),
        ({}, None),
    ],
)
def test_a_key_that_does_little_gets_a_note(changes, said):
    assert [said in note for note in fim_notes(tiny(**on_text(**changes)), 2048)] == [True] * bool(said)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_killed_run_resumes_with_the_same_bits_on_other_ranks_and_refuses_other_settings(files, tmp_path, streaming):
    job = on_text(data=files, data__streaming=streaming, training__bitwise=True, **FIM)
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    assert "rearranged for fill-in-the-middle" in finish(calm, **job)
    with pytest.raises(RunError, match="died"):
        attempt(killed, functools.partial(signal_during, 4, signal.SIGKILL), **job)
    said = refusal(killed, **job | {"data__fim_rate": 0.6})
    assert "in its dataset" in said and "fim_rate 0.6" in said
    workers = {"training__dataloader__num_workers": 1} if streaming else {}
    assert "Resuming from" in finish(killed, **job | {"seed": None, "shard": 2, "local": 6}, **workers)
    assert curve(killed) == curve(calm)
    assert_identical(tensors_at(killed, 6), tensors_at(calm, 6))
