"""A dataset of your own: conversations in JSON Lines, each laid out as one document.

    {"messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]}

Train on it with:

    torchtitan train --job.plugins examples/dialogue_dataset.py \\
        --training.dataset dialogues --training.dataset_path 'chats/*.jsonl'
"""

from typing import Any

from torchtitan.data import register_dataset
from torchtitan.errors import InputError


def load(path: str | None) -> Any:
    """Any iterable will do. A streamed Hugging Face dataset also has shards, which several ranks read at once."""
    import datasets

    if path is None:
        raise InputError("The dialogues dataset needs its files. Set training.dataset_path.")
    return datasets.load_dataset("json", data_files=path, split="train", streaming=True)


def lay_out(record: dict[str, Any]) -> str:
    """An empty text is skipped, and counted in the log."""
    return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in record["messages"])


register_dataset("dialogues", load, lay_out)
