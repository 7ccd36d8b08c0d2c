"""What the log and the rows say of each source's tokens, epochs and losses."""

import numpy as np
import pytest

from tests.chats import conversations, said, save_chats
from tests.data.corpora import Reader, documents, on_text, save_jsonl, tokenizer, tokens_of
from tests.helpers import tiny
from torchtitan.data.accounting import DataReport
from torchtitan.data.saved_position import SavedData
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import InputError

TEXTS = documents(40)
SIZE = len(tokens_of(TEXTS))
JOB = {"seq_len": 31, "batch": 4, "local": 4, "steps": 20}


def accounts_after(count, **job):
    reader = Reader(**job)
    accounts = DataReport(reader.mixture, tiny(**on_text(**job)))
    accounts.log_sources()
    for _ in range(count):
        reader.steps(1)
        accounts.log_streams()
    return {name.rpartition("/")[2]: value for name, value in accounts.metrics().items()}


@pytest.fixture
def with_empty_records(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [None, *TEXTS, " "])
    path.write_text(path.read_text() + '{"url": "x"}\n')
    return path


@pytest.mark.parametrize("ahead", [False, True])
def test_start_up_gives_a_corpus_its_tokens_epochs_and_losses(tmp_path, with_empty_records, log, ahead):
    if ahead:
        prepare([str(with_empty_records)], "text", tokenizer(), tmp_path / "tokens")
    row = accounts_after(1, data=tmp_path / "tokens" if ahead else with_empty_records, **JOB)
    assert (row["skipped_records"], row["lost_tokens"]) == (3, SIZE % 32) and SIZE % 32
    assert f"has {SIZE:,} tokens. By its last step, the job takes {80 / (SIZE // 32):.3g} epochs" in log.text
    assert f"Left out of each epoch: 3 empty records; {SIZE % 32} tokens" in log.text


def test_a_stream_gives_the_same_as_it_goes(with_empty_records, log):
    row = accounts_after(1, data=with_empty_records, data__streaming=True, **JOB)
    assert (row["skipped_records"], row["lost_tokens"]) == (3, 0)
    assert "is a stream, of which the job takes 2,480 tokens" in log.text
    assert f"has {SIZE:,} tokens. By its last step, the job takes about {80 * 32 / SIZE:.3g} epochs" in log.text
    assert "Left out so far: 3 empty records." in log.text


def test_a_stream_that_loses_too_much_has_a_step_to_save_and_stays_stopped(tmp_path, log):
    chats = conversations(20, turns=(1, 1)) + [said("user", "a", "assistant", "the list " * 60)] * 5
    job = {"data": save_chats(tmp_path / "a.jsonl", chats), "data__streaming": True, "data__chat_template": "chatml"}
    job |= {"seq_len": 99, "batch": 1, "local": 1, "data__max_lost_fraction": 0.05}
    row = accounts_after(1, **job)
    assert row["skipped_records"] == 5 and row["lost_tokens"] > 5 * 120
    assert "5 conversations with no answer that fits" in log.text and f"{row['lost_tokens']:,} assistant's" in log.text
    first = Reader(**job)
    first.steps(1)
    again, allowed, longer = (Reader(**job | more) for more in ({}, {"data__max_lost_fraction": 1.0}, {"seq_len": 400}))
    for reader in (again, allowed, longer):
        reader.mixture.restore(first.state())
    for reader in (first, again):
        with pytest.raises(InputError, match=r"A seq_len of \d+ would do"):
            reader.steps(1)
    assert len(allowed.steps(30)) == len(longer.steps(30)) == 30


def test_one_of_a_kind_is_in_the_singular(tmp_path, log):
    accounts_after(1, data=save_jsonl(tmp_path / "a.jsonl", [None, *TEXTS]), **JOB | {"seq_len": SIZE - 2})
    assert "Left out of each epoch: 1 empty record; 1 token that fills no sample." in log.text
    assert "Skipped 1 record with" in log.text


def tail_refusal(tmp_path, size, saved=None, **job):
    """Returns the message with which a job on so many tokens is refused, or None."""
    np.save(tmp_path / "a.npy", np.arange(size) % 2000)
    try:
        Reader(**{"data": tmp_path / "a.npy", "batch": 1, "local": 1, "steps": 9} | job).mixture.check_lost_tokens(
            saved
        )
    except InputError as error:
        return str(error)
    return None


def test_a_long_tail_of_plain_text_is_refused_with_a_length_that_would_do(tmp_path):
    message = tail_refusal(tmp_path, 15_000, seq_len=4096)
    assert message is not None
    assert "loses 2,709 of its 15,000 tokens (18.1%)" in message and "data.max_lost_fraction = 0.05" in message
    assert "A seq_len of 2,048 would do" in message and tail_refusal(tmp_path, 15_000, seq_len=2048) is None
    assert tail_refusal(tmp_path, 15_000, seq_len=4096, data__max_lost_fraction=0.2) is None
    assert tail_refusal(tmp_path, 15_000, seq_len=4096, steps=3)
    assert tail_refusal(tmp_path, 15_000, seq_len=4096, steps=2) is None  # it ends before the epoch does
    assert "seq_len of 8,192" in tail_refusal(tmp_path, 15_000, seq_len=64, phases="[{start_step = 3, seq_len = 8192}]")


def test_a_short_tail_is_refused_only_if_the_limit_is_not_the_default(tmp_path):
    assert tail_refusal(tmp_path, 4097 + 2047, seq_len=4096) is None
    assert tail_refusal(tmp_path, 4097 + 2048, seq_len=4096)
    assert tail_refusal(tmp_path, 100, seq_len=63) is None
    assert tail_refusal(tmp_path, 100, seq_len=63, data__max_lost_fraction=0.05) is None  # as in a saved config.toml
    assert "A seq_len of 32 would do" in tail_refusal(tmp_path, 100, seq_len=63, data__max_lost_fraction=0.04)


def test_a_resume_judges_the_tail_only_of_a_source_that_it_adds(tmp_path):
    assert tail_refusal(tmp_path, 15_000, seq_len=64) is None
    for dataset, path, is_refused in ((None, tmp_path / "a.npy", False), ("synthetic", None, True)):
        first = Reader(dataset=dataset, data=path, seq_len=64, batch=1, local=1)
        first.steps(2)
        saved = SavedData(first.state(), first.mixture.fingerprint)
        assert bool(tail_refusal(tmp_path, 15_000, saved, seq_len=4096)) == is_refused
