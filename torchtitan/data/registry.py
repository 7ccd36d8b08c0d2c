"""Datasets that a plugin adds."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torchtitan.errors import InputError, shown

BUILT_IN = ("sample", "synthetic")
Processor = Callable[[Any], str | list[dict[str, Any]] | None]


class Registered(NamedTuple):
    loader: Callable[[Any], Iterable[Any]]
    processor: Processor | None


REGISTERED: dict[str, Registered] = {}


def register_dataset(name: str, loader: Callable[[Any], Iterable[Any]], processor: Processor | None = None) -> None:
    """Makes `name` a value of `training.dataset`, `validation.dataset` and a source's `dataset`.

    `loader` takes the `dataset_path` beside the name, or None. It returns the records, in the same order each time: a
    Hugging Face dataset, streamed or not, or any other iterable. `processor` turns a record into its text, or into
    a list of messages. With none, a record is the text itself, has it in `data.text_field`, or is a conversation.
    """
    if name.lower() in BUILT_IN:
        raise InputError(f"register_dataset: {shown(name)} is built in. Choose another name.")
    if not callable(loader) or not (processor is None or callable(processor)):
        raise InputError(f"register_dataset: the loader and the processor of {shown(name)} should be functions.")
    REGISTERED[name.lower()] = Registered(loader, processor)
