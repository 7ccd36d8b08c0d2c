"""A short chat template, and the rows that conversations should become under it."""

import numpy as np
import pytest

from tests.data.corpora import tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import with_template

# In the packaged tokenizer, and short.
BRIEF = (
    "{% for m in messages %}{{ '<|start_header_id|>' if m.role == 'assistant' else bos_token }}{{ m.content }}"
    "<|eot_id|>{% endfor %}{{ '<|start_header_id|>' if add_generation_prompt else '' }}"
)
JOB = {"data__chat_template": BRIEF, "seq_len": 63, "batch": 4, "local": 4, "data__max_lost_fraction": 1}
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])


def encoded(chats):
    chat = ChatEncoder(with_template(tokenizer(), BRIEF))
    return [(tuple(ids), tuple(masked)) for ids, masked in (chat.encode({"messages": each}) for each in chats)]


def whole_turns(chats, window):
    """Of each conversation, the most questions with their answers that fit. One with none is left out."""
    starts = ([each[:end] for end in range(len(each), 0, -2)] for each in chats)
    fitting = ([found for found in encoded(each) if len(found[0]) <= window] for each in starts)
    return [found[0] for found in fitting if found]


def unpacked(windows):
    """Each row's conversations."""
    rows = []
    for row in range(len(windows.tokens)):
        end = windows.tokens.shape[1] - windows.padding(row)
        starts = np.flatnonzero(windows.opens[row, :end])[1:]
        parts = (np.split(column[row, :end], starts) for column in (windows.tokens, windows.masked))
        rows.append([(tuple(ids), tuple(masked)) for ids, masked in zip(*parts, strict=True)])
    return rows


def rows_of(reader, steps):
    return [row for _ in range(steps) for row in unpacked(reader.windows())]
