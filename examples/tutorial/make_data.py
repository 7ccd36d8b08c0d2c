"""Writes the conversations and the task that docs/tutorial.md uses: python examples/tutorial/make_data.py FOLDER"""

import calendar
import json
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

SENTENCES = [
    "Return the number of items in the list.",
    "The default value is used if the key is not found.",
    "This method is called when the object is created.",
    "If the file does not exist, an error is raised.",
    "The first argument must be a string.",
    "Create a new instance of the class.",
    "The result is the same as for the built-in function.",
    "It can be used to read data from a file.",
]


def conversations() -> Iterator[dict[str, Any]]:
    for names in (calendar.day_name[:], calendar.month_name[1:]):
        for index, name in enumerate(names):
            for word, step in (("after", 1), ("before", -1)):
                question, answer = f"What comes {word} {name}?", f"{names[(index + step) % len(names)]}."
                yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def questions(chance: random.Random) -> Iterator[dict[str, Any]]:
    """Which of four orders of the same words is English?"""
    for sentence in SENTENCES * 5:
        first, *middle, last = sentence.split()
        orders = {sentence}
        while len(orders) < 4:
            orders.add(" ".join([first, *chance.sample(middle, len(middle)), last]))
        choices = chance.sample(sorted(orders), len(orders))
        yield {"choices": choices, "label": choices.index(sentence)}


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main(folder: Path) -> None:
    chance, data = random.Random(0), folder / "tasks" / "word_order.jsonl"
    data.parent.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "chats.jsonl", chance.choices([*conversations()], k=2000))
    write_lines(data, questions(chance))
    task = {
        "task": "word_order",
        "output_type": "multiple_choice",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "",
        "target_delimiter": "",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    data.with_suffix(".yaml").write_text(json.dumps(task, indent=2))  # JSON is YAML too


if __name__ == "__main__":
    main(Path(sys.argv[1]))
