"""What a configuration says of fill-in-the-middle for each source."""

from dataclasses import dataclass
from typing import Any

from torchtitan.config.keys import KEYS
from torchtitan.config.schema import Config, SourceConfig

_OF_A_SOURCE = ("fim_rate", "fim_suffix_first", "fim_span")
_CHARACTERS_IN_A_TOKEN = 4


@dataclass(frozen=True)
class FimSettings:
    """With the tokenizer and the markers, these decide the tokens of every document."""

    rate: float
    suffix_first: float
    span: int  # in characters
    seed: int

    @property
    def description(self) -> str:
        values = f"fim_rate {self.rate}, fim_suffix_first {self.suffix_first}, fim_span {self.span}, seed {self.seed}"
        return f"rearranged for fill-in-the-middle ({values})"


def _values(config: Config, source: SourceConfig) -> list[Any]:
    return [getattr(config.data if getattr(source, leaf) is None else source, leaf) for leaf in _OF_A_SOURCE]


def fim_of(config: Config, source: SourceConfig | None = None) -> FimSettings | None:
    """Returns the settings of an entry of `data.sources` or else of the job's one source, or None if it stays plain."""
    rate, suffix_first, span = _values(config, source or SourceConfig())
    return FimSettings(rate, suffix_first, span, config.debug.seed or 0) if rate else None


def fim_notes(config: Config, seq_len: int) -> list[str]:
    """Returns notes on keys that do less than they seem to. `seq_len` is the job's longest."""
    data, notes = config.data, []
    sources = data.sources or [SourceConfig(dataset=config.training.dataset or None)]
    on = [source for source in sources if fim_of(config, source) and (source.dataset or "").lower() != "synthetic"]
    idle = [
        f"data.{leaf}"
        for leaf in (*_OF_A_SOURCE, "fim_markers")
        if getattr(data, leaf) != KEYS[f"data.{leaf}"].default
        and all(getattr(source, leaf, None) is not None for source in on)
    ]
    for index, source in enumerate(data.sources):
        own = (leaf for leaf in _OF_A_SOURCE if getattr(source, leaf) is not None and source not in on)
        idle += [f"data.sources[{index}].{leaf}" for leaf in own if leaf != "fim_rate" or source.fim_rate]
    if idle:
        notes.append(f"{', '.join(idle)}: no effect, since no text is rearranged for fill-in-the-middle by that value.")
    if (span := max((_values(config, source)[-1] for source in on), default=0)) > _CHARACTERS_IN_A_TOKEN * seq_len:
        notes.append(
            f"a fim_span of {span:,} characters is more than {seq_len:,} tokens usually hold, so a long document's "
            f"middle seldom shares a sample with its prefix and suffix. Try data.fim_span = {max(16, 2 * seq_len)}."
        )
    return notes
