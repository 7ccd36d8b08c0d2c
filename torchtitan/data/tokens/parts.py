"""A corpus tokenised in parts: which files each part takes, and whether the parts at hand make a whole."""

import bisect
import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pydantic

from torchtitan.errors import InputError

MAX_PARTS = 99_999
PART_FOLDER = re.compile(r"part-\d{5}-of-\d{5}")
_NAMED = 8


class CorpusPart(pydantic.BaseModel, frozen=True):
    index: pydantic.NonNegativeInt  # from 0, as Slurm and datatrove count
    count: int = pydantic.Field(ge=1, le=MAX_PARTS)
    corpus: str = ""  # a digest of the inputs of all parts, and of the tokenizer

    @property
    def folder_name(self) -> str:
        """The name of its folder, which sorts in the order of the parts."""
        return f"part-{self.index:05}-of-{self.count:05}"


def share_of(sizes: Sequence[int], index: int, count: int) -> slice:
    """Returns a part's files, with the largest share as small as can be.

    They are consecutive, so that the parts in order are the tokens of a single run.
    """
    ends = [0, *itertools.accumulate(sizes)]

    def boundaries(limit: int) -> list[int]:
        found = [0]
        for left in reversed(range(count)):
            furthest = bisect.bisect_right(ends, ends[found[-1]] + limit) - 1
            # While there are enough, a file is left for each later part.
            found.append(min(furthest, max(len(sizes) - left, found[-1] + 1)))
        return found

    limit = bisect.bisect_left(range(ends[-1] + 1), True, key=lambda limit: boundaries(limit)[-1] == len(sizes))
    return slice(*boundaries(limit)[index : index + 2])


def check_parts(parts: Mapping[Path, CorpusPart]) -> None:
    """Refuses parts that are missing, doubled or of another corpus. `parts` has those of one source, by folder."""
    wholes = collections.defaultdict[tuple[str, int], dict[int, Path]](dict)
    beside: dict[Path, Path] = {}
    usual = collections.Counter((part.corpus, part.count) for part in parts.values())
    # Those that most others agree with come first, so that the odd one is named.
    for folder, part in sorted(parts.items(), key=lambda item: -usual[item[1].corpus, item[1].count]):
        first = beside.setdefault(folder.parent, folder)
        if (parts[first].corpus, parts[first].count) != (part.corpus, part.count):
            raise InputError(
                f"{folder} does not belong with {first}: they were made from other inputs, with another tokenizer or "
                "as another number of parts. Run `torchtitan tokenize` again for every part, with the same arguments."
            )
        if (same := wholes[part.corpus, part.count].setdefault(part.index, folder)) != folder:
            raise InputError(f"{folder} and {same} are both part {part.index} of {part.count}. Remove one.")
    for (_, count), present in wholes.items():
        if missing := [index for index in range(count) if index not in present]:
            names = ", ".join(CorpusPart(index=index, count=count).folder_name for index in missing[:_NAMED])
            more = f" and {len(missing) - _NAMED:,} more" if len(missing) > _NAMED else ""
            raise InputError(
                f"{min(present.values()).parent} is missing {names}{more}. Run `torchtitan tokenize` for each, as "
                f"with --part {missing[0]}/{count}."
            )
