"""Each token of an answer is trained on or counted as lost, and a source that loses too many is refused."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chats import conversations, said, save_chats
from tests.data.chat.helpers import JOB, both_ways, encoded, rows_of, whole_turns
from tests.data.corpora import Reader, tokenizer
from torchtitan.data.chat.fitting import Answers, Fit
from torchtitan.data.stream import chat_schedule
from torchtitan.errors import InputError

LONG_QUESTION = said("user", "the list " * 40, "assistant", "a")
EMPTY_QUESTION = said("user", "a", "assistant", "the value", "user", "", "assistant", "a list")


def counted(found):
    return sum(masked.count(False) for _, masked in found)


def first_error(**job):
    with pytest.raises(InputError) as raised:
        reader = Reader(**job)
        reader.mixture.check_lost_tokens(None)
        reader.steps(40)
    return str(raised.value)


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=7), min_size=1, max_size=9), st.integers(1, 40))
def test_a_conversation_keeps_the_answers_that_fit_and_none_is_cut(chats, window):
    """Each is the lengths of its turns, of which every second counts."""
    masks = [np.repeat(np.arange(len(turns)) % 2 == 0, turns) for turns in chats]
    whole = np.array([*map(len, masks)])
    fit = Fit.of(whole, Answers.of(np.concatenate(masks), whole.cumsum() - whole), window)
    for turns, (_, length, kept, lost) in zip(chats, zip(*fit, strict=True), strict=True):
        end = max(end for end in range(0, len(turns) + 1, 2) if sum(turns[:end]) <= window)
        assert (kept, lost) == (sum(turns[1:end:2]), sum(turns[end + 1 :: 2]))
        assert length == (sum(turns) if end and sum(turns) <= window else sum(turns[:end]))


@both_ways
def test_the_tokens_trained_on_and_those_lost_are_the_tokens_given(tmp_path, streamed):
    chats = conversations(60, words=(1, 12))
    unanswered = [LONG_QUESTION, said("user", "only a question")]
    path = save_chats(tmp_path / "a.jsonl", [EMPTY_QUESTION, *chats[:30], *unanswered, [], EMPTY_QUESTION, *chats[30:]])
    job = JOB | {"data": path, "data__streaming": streamed, "data__shuffle_buffer": 16, "batch": 1, "local": 1}
    reader, expected, found = Reader(**job, data__shuffle=False), whole_turns(chats, 64), []
    while len(found) < len(expected):
        found += rows_of(reader, 1)[0]
        state, reader = reader.state(), Reader(**job, data__shuffle=False) if len(found) % 5 == 0 else reader
        if not reader.mixture.position.step:
            reader.mixture.restore(state)
    assert sorted(found) == sorted(expected) != sorted(encoded(chats))
    in_empty = 2 * sum(len(tokenizer().encode(text)) for text in ("the value", "a list"))
    assert counted(found) + reader.metrics().lost_tokens == counted(encoded(chats + unanswered)) + in_empty
    assert reader.metrics().skipped_records == 5 + len(chats) - len(expected)


@both_ways
def test_the_refusal_names_the_shortest_length_that_would_do(tmp_path, streamed):
    path = save_chats(tmp_path / "a.jsonl", conversations(40, words=(1, 20)))
    job = JOB | {"data": path, "data__streaming": streamed, "data__max_lost_fraction": 0.05}
    needed = int(re.search(r"max_lost_fraction = 0.05. A seq_len of (\d+) would do", first_error(**job))[1])
    assert f"A seq_len of {needed} would do" in first_error(**job | {"seq_len": needed - 1})
    reader = Reader(**job | {"seq_len": needed})
    reader.mixture.check_lost_tokens(None)
    assert all(rows_of(reader, 20))


@both_ways
@pytest.mark.parametrize(
    ("messages", "phrase"),
    [(LONG_QUESTION, "no token would count. A seq_len of"), (said("user", "a"), "no answer to learn from")],
)
def test_a_job_in_which_no_token_counts_is_refused_whatever_the_limit(tmp_path, streamed, messages, phrase):
    path = save_chats(tmp_path / "a.jsonl", [messages] * 8)
    assert phrase in first_error(data=path, data__streaming=streamed, data__shuffle_buffer=4, **JOB)


@both_ways
def test_answers_beside_an_empty_turn_count_towards_the_limit(tmp_path, streamed):
    path = save_chats(tmp_path / "a.jsonl", conversations(4, turns=(1, 1)) + [EMPTY_QUESTION] * 4)
    job = JOB | {"data": path, "data__streaming": streamed, "data__max_lost_fraction": 0.05}
    assert "Mend the records that have an empty turn" in first_error(**job)


def test_a_stream_is_judged_before_its_end_but_not_on_its_first_records(tmp_path, monkeypatch):
    path = save_chats(tmp_path / "a.jsonl", [LONG_QUESTION] * 10 + conversations(400, turns=(1, 1)))
    job = JOB | {"data": path, "data__streaming": True, "data__shuffle": False, "data__shuffle_buffer": 10}
    job["data__max_lost_fraction"] = 0.05
    assert all(rows_of(Reader(**job), 40))
    monkeypatch.setattr(chat_schedule, "JUDGED_AFTER", 20)
    assert "loses 20 of its" in first_error(**job)
