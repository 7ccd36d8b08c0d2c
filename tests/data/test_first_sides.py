"""A run whose position is of version 2 keeps the conversations that it held out, though their text has changed."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.corpora import on_text, tokenizer
from tests.helpers import tiny
from torchtitan.data.loader import open_mixture
from torchtitan.data.migrate import spec_in_run
from torchtitan.data.opening import open_corpus
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import validation_sources
from torchtitan.data.stream.loader import alone
from torchtitan.recipe.schedule import timeline_of

# As the release with that version chose them.
HELD_OUT = {"jsonl": {5, 14, 20, 22}, "parquet": {2, 8, 9, 14, 17, 19, 20, 22, 23}}


def record(number):
    key = ("city", "port")[number % 2]
    call = {"function": {"name": "tide", "arguments": {key: "x"}}, "type": "function"}
    messages = [
        {"role": "user", "content": f"ask{number}:"},
        {"role": "assistant", "tool_calls": [call], "content": "", "weight": 1},
        {"role": "tool", "content": "low"},
        {"role": "assistant", "content": "Low."},
    ]
    tool = {"type": "function", "function": {"name": "tide", "parameters": {key: {"type": "string"}}}}
    return {"messages": messages, "tools": [tool]}


def numbers_in(tokens):
    return set(map(int, re.findall(r"ask(\d+):", tokenizer().decode(tokens.ravel().tolist()))))


def sides(config, saved):
    """Returns what several epochs train on, what validation scores, and the position."""
    mixture = open_mixture(config, tokenizer(), 2256, timeline_of(config, 60), saved=saved)
    mixture.start(alone())
    mixture.advance(step := mixture.read(range(60)))
    (spec,) = validation_sources(config).values()
    corpus = open_corpus(spec_in_run(spec, config.data, mixture.listings), config.data, tokenizer(), 2256)
    held_out = numbers_in(corpus.read([0], corpus.size, False).tokens)
    return numbers_in(step.batch.tokens), held_out, SavedData(mixture.state(), mixture.fingerprint)


@pytest.mark.parametrize(("suffix", "streaming"), [("jsonl", True), ("parquet", True), ("jsonl", False)])
def test_what_an_earlier_run_held_out_is_never_trained_on(tmp_path, suffix, streaming):
    records, path = [*map(record, range(24))], tmp_path / f"chats.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    keys = {"validation__enable": True, "validation__split": 0.3, "data__chat_template": "chatml"}
    config = tiny(**on_text(data=path, seq_len=600, batch=60, data__streaming=streaming, **keys))
    _, of_a_new_run, saved = sides(config, None)
    assert of_a_new_run != HELD_OUT[suffix]
    fingerprint, saved = saved.fingerprint, saved._replace(state=saved.state | {"format_version": 2})
    for _ in range(2):  # the second resume has a position of today's version
        trained, held_out, saved = sides(config, saved)
        assert held_out == HELD_OUT[suffix] and trained == set(range(24)) - held_out
        assert saved.fingerprint == fingerprint or not streaming
