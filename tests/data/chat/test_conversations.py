"""Records in each form, their packing, and their order in the cache and in streams."""

import csv
import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chats import CALL, conversations, said, save_chats, template
from tests.data.chat.helpers import BRIEF, JOB, both_ways, encoded, rows_of, unpacked, whole_turns
from tests.data.corpora import Reader, documents, save_jsonl, sources, tokenizer
from torchtitan.commands.main import run
from torchtitan.data.chat import packing
from torchtitan.data.chat.packing import pack
from torchtitan.data.documents.reader import DocumentReader, ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.excerpt import Excerpt, open_text
from torchtitan.data.registry import REGISTERED, Registered
from torchtitan.errors import InputError
from torchtitan.runtime.environment import CACHE_FOLDER
from torchtitan.tokenizer.chat import encoder

PLAIN = said("user", "Hi, é", "assistant", 'Say "so"\nthen')
WITH_SYSTEM = [*said("system", "Be brief."), *PLAIN]


def read(path, **reading):
    return [
        piece.text and piece.text.variables() for piece in DocumentReader(path, ReadOptions(**reading), FileCursor())
    ]


def lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    "record",
    [
        {"messages": WITH_SYSTEM, "id": 3},
        {"text": None, "messages": WITH_SYSTEM},
        {"Messages": json.dumps(PLAIN), "system": "Be brief."},
        {
            "messages": [
                {**each, "content": [{"type": "text", "text": each["content"]}], "name": None} for each in WITH_SYSTEM
            ]
        },
        {
            "conversations": [
                {"from": role, "value": each["content"]}
                for role, each in zip(("system", "Human", "gpt"), WITH_SYSTEM, strict=True)
            ]
        },
        {"system": "Be brief.", "prompt": PLAIN[0]["content"], "completion": PLAIN[1]["content"]},
        {"prompt": WITH_SYSTEM[:2], "completion": WITH_SYSTEM[2:]},
    ],
)
def test_each_form_is_the_same_conversation_in_each_kind_of_file(tmp_path, record):
    (tmp_path / "one.json").write_text(json.dumps(record, indent=1))
    (tmp_path / "wrapped.json").write_text(json.dumps({"conversations": [record]}))
    files = [lines(tmp_path / "a.jsonl", record), tmp_path / "one.json", tmp_path / "wrapped.json"]
    if "text" not in record:
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
        with (tmp_path / "a.csv").open("w", newline="") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
            csv.writer(file).writerows([record, cells])
        files += [tmp_path / "a.parquet", tmp_path / "a.csv"]
    assert [read(file) for file in files] == [[{"messages": WITH_SYSTEM}]] * len(files)


def test_tools_come_in_openais_form_or_sharegpts(tmp_path):
    tools, called = [{"name": "look_up"}], {"role": "assistant", "content": "", "tool_calls": [CALL]}
    turns = {"human": "a", "function_call": json.dumps(CALL["function"]), "observation": "b"}
    shared = {
        "conversations": [{"from": role, "value": text} for role, text in turns.items()],
        "tools": json.dumps(tools),
    }
    own = {"messages": [*said("user", "a"), called, *said("tool", "b")], "tools": tools}
    (tmp_path / "array.json").write_text(json.dumps([shared, own]))
    assert read(tmp_path / "array.json") == read(lines(tmp_path / "a.jsonl", shared, own)) == [own, own]


def test_text_wins_and_the_field_can_be_named(tmp_path):
    path = lines(
        tmp_path / "a.jsonl", {"text": "words", "messages": PLAIN}, {"text": "", "prompt": "a", "completion": "b"}
    )
    assert [piece.text for piece in DocumentReader(path, ReadOptions(), FileCursor())] == ["words", ""]
    assert read(lines(path, {"chosen": PLAIN}, {"chosen": None}), messages="chosen") == [{"messages": PLAIN}, ""]


def test_a_tokenizer_is_trained_on_what_the_messages_say(tmp_path):
    text = open_text(str(save_chats(tmp_path / "a.jsonl", [PLAIN])), "text")
    assert list(Excerpt([text], 1000)) == ['Hi, é\nSay "so"\nthen']


@both_ways
@pytest.mark.parametrize(
    ("record", "phrase"),
    [
        ({"messages": said("user", "a", "robot", "b")}, "line 3: message 2 has the unknown role 'robot'"),
        ({"messages": [{"content": "a"}]}, "line 3: message 1 has no role"),
        ({"messages": said("user", [{"type": "image"}])}, "line 3: the content of message 1 is .*, not text"),
        ({"messages": ["a"]}, "line 3: message 1 is 'a', not an object"),
        ({"messages": "a"}, "line 3: 'messages' is the text 'a', which is not JSON"),
        ({"text": "words"}, "record 3: it is plain text, but its source began with a conversation"),
        (
            {"messages": [PLAIN[0], {"role": "assistant", "tool_calls": [CALL]}]},
            "record 3: .* leaves out its tool calls",
        ),
    ],
)
def test_a_bad_conversation_names_its_file_and_record(tmp_path, streamed, record, phrase):
    path = lines(tmp_path / "bad.jsonl", {"messages": PLAIN}, {"messages": PLAIN}, record)
    with pytest.raises(InputError, match=rf"bad\.jsonl, {phrase}"):
        Reader(data=path, data__streaming=streamed, **JOB).windows()


@both_ways
def test_conversations_need_a_template_and_a_source_of_their_own(tmp_path, streamed):
    with pytest.raises(InputError, match="need a chat template"):
        Reader(data=save_chats(tmp_path / "a.jsonl", [PLAIN]), data__streaming=streamed)
    path = lines(tmp_path / "b.jsonl", {"text": "words " * 99}, {"messages": PLAIN})
    with pytest.raises(InputError, match="record 2: it is a conversation, but its source began with plain text"):
        Reader(data=path, data__streaming=streamed, **JOB).windows()


@given(st.lists(st.integers(1, 40), max_size=60), st.integers(1, 32))
def test_packing_keeps_each_conversation_once_and_whole(lengths, window):
    packed = pack(lengths, window)
    assert sorted(index for each in packed for index in each) == [*range(len(lengths))]
    sizes = sorted(sum(min(lengths[index], window) for index in each) for each in packed)
    assert all(size <= window for size in sizes) and (len(sizes) < 2 or sizes[0] + sizes[1] > window)


def test_packing_stays_as_saved_positions_expect_it():
    assert pack([3, 7, 12, 2, 5, 4, 3, 1], 10) == [[0, 1], [2], [3, 6], [4, 5, 7]]


@both_ways
def test_padding_is_under_five_percent(tmp_path, streamed):
    """The lengths are log-normal, with a median of an eighth of the window."""
    lengths = np.random.default_rng(0).lognormal(math.log(256 / 8), 1.0, 1600).round().astype(int)
    path = save_chats(tmp_path / "a.jsonl", [said("user", "a", "assistant", "a" + " a" * (n - 6)) for n in lengths])
    windows = Reader(data=path, data__streaming=streamed, **JOB | {"seq_len": 256, "batch": 300}).windows()
    assert np.median([len(ids) for row in unpacked(windows) for ids, _ in row]) == pytest.approx(32, abs=3)
    assert sum(map(windows.padding, range(300))) < 0.05 * windows.tokens.size


def test_a_replacement_rank_reuses_the_packing_of_the_same_corpus_and_length_only(tmp_path, monkeypatch):
    def samples(count, length):
        path = save_chats(tmp_path / f"{count}.jsonl", conversations(count))
        return Reader(data=path, **JOB | {"seq_len": length}).windows().tokens.tolist()

    cases = [(40, 64), (50, 64), (40, 128)]
    expected = [samples(*case) for case in cases]
    monkeypatch.setenv(CACHE_FOLDER, str(tmp_path))
    assert [samples(*case) for case in cases] == expected
    monkeypatch.delattr(packing.Packing, "_groups")
    assert [samples(*case) for case in cases] == expected


@both_ways
def test_an_epoch_has_each_conversation_once_and_cuts_only_long_ones(tmp_path, monkeypatch, caplog, streamed):
    monkeypatch.setattr(packing, "GROUP", 4)
    chats = conversations(150, words=(1, 9))
    for index in range(3):
        save_chats(tmp_path / "chats" / f"{index}.jsonl", chats[index::3])
    reader = Reader(data=tmp_path / "chats", data__streaming=streamed, data__shuffle_buffer=40, **JOB)
    found = [each for row in rows_of(reader, 70) for each in row]
    expected, cut = sorted(whole_turns(chats, 64)), sum(len(ids) > 64 for ids, _ in encoded(chats))
    assert sorted(found[:150]) == sorted(found[150:300]) == expected and found[:150] != found[150:300]
    if streamed:
        assert 0 < 2 * cut <= reader.mixture.streams[0].position.cut <= 3 * cut
    else:
        assert cut and f"{cut} of the 150 conversations" in caplog.text


@both_ways
def test_a_resume_goes_on_exactly_through_phases_and_skips(tmp_path, streamed):
    mixture = sources(
        {"path": save_chats(tmp_path / "chat.jsonl", conversations(90)), "weight": 3},
        {"path": save_jsonl(tmp_path / "text.jsonl", documents(90))},
    )
    phases = "[{start_step = 3, seq_len = 31}, {start_step = 5, seq_len = 95}]"
    job = JOB | {"data__sources": mixture, "phases": phases, "data__skip_steps": "2,6", "steps": 14}
    job |= {"data__streaming": streamed, "data__shuffle_buffer": 30}
    reader, states, steps = Reader(**job), [], []
    for _ in range(14):
        states.append(reader.state())
        steps.append(reader.windows())
    assert [step.tokens.shape[1] for step in steps[1:5]] == [64, 32, 32, 96]
    assert all(step.masked.any(1).sum() == 3 for step in steps)
    for done in (1, 2, 3, 5, 9):
        resumed, passed = Reader(**job), Reader(**job)
        resumed.mixture.restore(states[done])
        passed.windows()
        passed.mixture.skip_to(done)
        for each in (resumed, passed):
            for step in steps[done : done + 2]:
                np.testing.assert_array_equal(each.windows(), step)


def test_a_stream_repeats_no_conversation_when_the_length_changes(tmp_path):
    chats = conversations(80, turns=(1, 1))
    job = JOB | {"phases": "[{start_step = 2, seq_len = 95}, {start_step = 3, seq_len = 63}]", "data__streaming": True}
    found = [each for row in rows_of(Reader(data=save_chats(tmp_path / "a.jsonl", chats), **job), 12) for each in row]
    assert sorted(found[:80]) == sorted(encoded(chats))


@both_ways
@pytest.mark.parametrize("masking", [False, True])
def test_plain_text_keeps_its_samples_in_a_mixture(tmp_path, streamed, masking):
    text, chat = save_jsonl(tmp_path / "t.jsonl", documents(99)), save_chats(tmp_path / "c.jsonl", conversations(50))
    job = JOB | {"data__streaming": streamed, "data__document_masking": masking}
    alone = Reader(data=text, **job).windows()
    mixed = Reader(data__sources=sources({"path": text}, {"path": chat}), **job | {"batch": 8}).windows()
    np.testing.assert_array_equal([column[::2] for column in mixed], alone)
    assert not alone.masked.any() and alone.opens.any() == masking
    assert {each for row in unpacked(mixed)[1::2] for each in row} <= set(whole_turns(conversations(50), 64))


def test_the_cache_follows_the_template(tmp_path):
    path = save_chats(tmp_path / "a.jsonl", conversations(9))
    readers = [Reader(data=path, **JOB | {"data__chat_template": each}) for each in (BRIEF, template("gemma"))]
    assert readers[0].mixture.fingerprint != readers[1].mixture.fingerprint


def test_new_rules_make_a_new_cache_and_keep_a_streams_position(tmp_path, monkeypatch):
    job = JOB | {"data": save_chats(tmp_path / "a.jsonl", conversations(9))}

    def opened():
        cached = Reader(**job).mixture.sources[0].corpus.files[0].folder
        return cached, Reader(**job, data__streaming=True).mixture.fingerprint

    before = opened()
    monkeypatch.setattr(encoder, "RULES", encoder.RULES + 1)
    after = opened()
    assert before[0] != after[0] and before[1] == after[1]


def test_a_plugins_records_may_be_conversations(monkeypatch):
    chats = conversations(20, turns=(1, 1))
    monkeypatch.setitem(REGISTERED, "records", Registered(lambda: [{"messages": each} for each in chats], None))
    monkeypatch.setitem(REGISTERED, "lists", Registered(lambda: range(20), chats.__getitem__))
    for name in ("records", "lists"):
        assert {each for row in rows_of(Reader(dataset=name, **JOB), 4) for each in row} == set(encoded(chats))


def test_a_plugins_dataset_loses_the_nulls_that_fill_its_structs(monkeypatch):
    import datasets

    calls = ({"function": {"name": "f", "arguments": {key: "a"}}} for key in ("port", "line"))
    records = [{"messages": [PLAIN[0], {"role": "assistant", "content": "", "tool_calls": [call]}]} for call in calls]
    monkeypatch.setitem(REGISTERED, "structs", Registered(lambda: datasets.Dataset.from_list(records), None))
    windows = Reader(dataset="structs", **JOB | {"data__chat_template": "chatml", "seq_len": 255}).windows()
    text = tokenizer().decode(windows.tokens[0].tolist())
    assert '"arguments": {"port": "a"}}' in text and '"arguments": {"line": "a"}}' in text


def test_tokenize_gives_the_samples_of_the_cache_in_any_number_of_parts(tmp_path, capsys):
    chats = conversations(60)
    for index in range(3):
        save_chats(tmp_path / "chats" / f"{index}.jsonl", chats[index::3])
    command = ["tokenize", str(tmp_path / "chats"), "--chat-template", BRIEF, "--output"]
    assert run([*command, str(tmp_path / "whole")]) == 0
    assert "has 60 conversations" in capsys.readouterr().out
    assert [run([*command, str(tmp_path / "parts"), "--part", f"{part}/2"]) for part in range(2)] == [0, 0]
    cached, whole, parts = (rows_of(Reader(data=tmp_path / name, **JOB), 6) for name in ("chats", "whole", "parts"))
    assert cached == whole == parts

    assert run([*command[:3], "chatml", "--output", str(tmp_path / "whole")]) == 2
    assert run([*command[:2], "--output", str(tmp_path / "other")]) == 2
    assert re.search("another chat template.*Set --chat-template", capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize("tokenized", [False, True])
def test_a_split_keeps_conversations_whole(tmp_path, tokenized):
    chats = conversations(200, turns=(1, 1))
    path = save_chats(tmp_path / "a.jsonl", chats)
    if tokenized:
        assert run(["tokenize", str(path), "--chat-template", BRIEF, "--output", str(tmp_path / "tokens")]) == 0
        path = tmp_path / "tokens"
    reader = Reader(data=path, validation__enable=True, validation__split=0.25, **JOB)
    found = {each for row in rows_of(reader, 30) for each in row}
    assert found < set(encoded(chats)) and 130 < len(found) < 170
