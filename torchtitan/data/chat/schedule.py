"""The order of a stream of conversations: each shuffle buffer is packed into whole windows."""

import numpy as np

from torchtitan.data.chat.packing import pack
from torchtitan.data.streaming.parcels import Spans
from torchtitan.data.streaming.schedule import Schedule

PADDING = -1  # in place of a reader


class PackedSchedule(Schedule):
    """`position.token` counts the whole length of the buffer's conversations that have been taken, without padding."""

    _packed: tuple[np.ndarray, int] | None = None  # the buffer and the window that `_windows` belong to
    _windows: list[np.ndarray]  # each has places in the buffer

    def take(self, count: int, window: int = 0) -> list[Spans]:
        """As many whole windows of the `count` tokens as the reported blocks decide, each with its padding."""
        taken = []
        while count and (self.position.token < self._size or self._next_buffer()):
            assert self._buffer is not None
            at = self.position
            if at.token == self._size:  # a resume at the very end of a buffer
                continue
            packings = [*at.packings] if at.token else []
            if not packings or packings[-1][0] != window:
                packings.append((window, 0))
            done = packings[-1][1]
            if not (self._packed and self._packed[0] is self._buffer and self._packed[1] == window):
                self._packed, self._windows = (self._buffer, window), _repacked(self._buffer["length"], packings)
            chosen = self._windows[done : done + count // window]
            taken += [_padded(self._buffer[places], window) for places in chosen]
            lengths = self._buffer["length"][np.concatenate(chosen)]
            self.position = at._replace(
                token=at.token + int(lengths.sum()),
                packings=[*packings[:-1], (window, done + len(chosen))],
                cut=at.cut + int((lengths > window).sum()),
            )
            count -= len(chosen) * window
        return taken


def _repacked(lengths: np.ndarray, packings: list[tuple[int, int]]) -> list[np.ndarray]:
    """The windows of the last packing. Each packs what those before it have left."""
    left, windows = lengths > 0, []
    for window, done in packings:
        places = np.flatnonzero(left)
        windows = [places[each] for each in pack(lengths[places].tolist(), window)]
        for each in windows[:done]:
            left[each] = False
    return windows


def _padded(documents: np.ndarray, window: int) -> Spans:
    lengths = documents["length"].clip(max=window)
    columns = (documents["reader"], PADDING), (documents["offset"], 0), (lengths, window - lengths.sum())
    return Spans(*(np.append(*pair) for pair in columns))
