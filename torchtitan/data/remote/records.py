"""Records that come from someone else's code, perhaps over a connection that drops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchtitan.data.documents.records import FileCursor, Malformed
from torchtitan.data.documents.texts import CountingReader
from torchtitan.errors import InputError
from torchtitan.storage.errors import is_transient, short_message
from torchtitan.storage.retry import RetryPolicy

_MAX_EARLY_ENDS = 3  # a file that ends at the same record this often is truncated; the connection is not at fault
_NETWORK_PACKAGES = ("aiohttp", "httpcore", "httpx", "urllib3")


def is_network_fault(error: Exception) -> bool:
    # A compressed file that stops early raises EOFError.
    lost = isinstance(error, OSError | EOFError) or type(error).__module__.startswith(_NETWORK_PACKAGES)
    return lost or is_transient(error)


@dataclass
class RetriedRecords:
    name: str
    rows: Callable[[int, int], Iterator[Any]]  # of a shard, after skipping so many
    text_of: Callable[[Any], str]
    diagnose: Callable[[int, Exception], None]  # raises an error of its own, if it knows a better one
    answered: bool = False

    def open(self, shard: int, start: FileCursor) -> CountingReader:
        return CountingReader(self._texts(shard, start.records), start)

    def _texts(self, shard: int, skip: int) -> Iterator[str]:
        for number, row in enumerate(self._retried(shard, skip), skip + 1):
            try:
                yield self.text_of(row)
            except Malformed as error:
                raise InputError(f"{self.name}, shard {shard}, record {number}: {error}.") from None

    def _retried(self, shard: int, done: int) -> Iterator[Any]:
        retry, early_ends = RetryPolicy(f"shard {shard} of {self.name}", self.answered), 0
        while True:
            before = done
            try:
                for row in self.rows(shard, done):
                    done, self.answered = done + 1, True
                    yield row
                return
            except Exception as error:
                self.diagnose(shard, error)
                if not is_network_fault(error):
                    raise
                if done > before:
                    retry.reset()
                    early_ends = 0
                early_ends += isinstance(error, EOFError)
                if early_ends == _MAX_EARLY_ENDS:
                    raise InputError(
                        f"{self.name}, shard {shard} is cut short after record {done:,}: {short_message(error)}. "
                        "Replace it."
                    ) from None
                retry.back_off(error)
