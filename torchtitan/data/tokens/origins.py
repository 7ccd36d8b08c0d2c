"""Which record of which shard each document of a token folder came from.

A run is a document's number, a shard and a record. The documents after it, up to the next run, come from the records
after that one. So the index grows with the files and the skipped records, and hardly with the documents.
"""

from collections.abc import Iterator

import numpy as np

from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.documents.records import FileCursor
from torchtitan.progress import advance

RUN_TYPE = np.dtype(("<i8", (3,)))
Place = tuple[int, int]  # a shard, and a record in it


def runs_of(places: list[Place], first_document: int) -> np.ndarray:
    """[runs, 3], for consecutive documents."""
    rows = np.empty(len(places), RUN_TYPE)
    rows[:, 0], rows[:, 1:] = np.arange(len(places)) + first_document, np.reshape(places, (-1, 2))
    begins = np.ones(len(rows), bool)
    begins[1:] = (np.diff(rows, axis=0) != (1, 0, 1)).any(axis=1)
    return rows[begins]


def place_in(run: np.ndarray, document: int) -> Place:
    first, shard, record = run.tolist()
    return shard, record + document - first


def runs_by_reading(text: ShardedText) -> Iterator[np.ndarray]:
    """Those of each shard in turn."""
    documents = 0
    for shard in range(len(text.sizes)):
        places = [(shard, piece.record) for piece in text.open(shard, FileCursor()) if piece.text and piece.opens]
        yield runs_of(places, documents)
        documents += len(places)
        advance()
