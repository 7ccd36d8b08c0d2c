"""Small tasks of each kind, as a user would write them."""

import json
import random

SUBJECTS = ["The river", "A small dog", "Our teacher", "The old clock", "Every function", "Café au lait"]
ENDINGS = [
    "runs down to the sea",
    "runs down the street and barks at the postman",
    "returns a value",
    "strikes twelve",
    "is",
    "writes on the board, and then asks us a question about it",
]
METRICS = {"multiple_choice": ["acc", "acc_norm"], "loglikelihood": ["acc", "perplexity"]}
METRICS |= {"loglikelihood_rolling": ["byte_perplexity", "bits_per_byte"], "generate_until": ["exact_match"]}


def documents(count):
    chance = random.Random(0)
    for index in range(count):
        story = " ".join(f"{chance.choice(SUBJECTS)} {chance.choice(ENDINGS)}." for _ in range(index % 3))
        subject = chance.choice(SUBJECTS)
        question = f"{story} {subject}".lstrip() + " " * (index % 4 == 1)
        text = " ".join(f"{chance.choice(SUBJECTS)} {chance.choice(ENDINGS)}." for _ in range(1 + 3 * (index % 4)))
        counted = ", ".join(map(str, range(1, 4 + index % 5)))
        yield {
            "question": question,
            "choices": chance.sample(ENDINGS, 4),
            "label": chance.randrange(4),
            "text": text,
            "counted": f"Count: {counted},",
            "following": f" {4 + index % 5 + (index % 3 == 0)}",  # every third is wrong
        }


def write_task(folder, name, kind, **settings):
    """JSON is YAML too."""
    task = {"task": name, "output_type": kind, "test_split": "test", "fewshot_split": "test", "dataset_path": "json"}
    task["dataset_kwargs"] = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    task["metric_list"] = [{"metric": metric} for metric in METRICS[kind]]
    task |= {"doc_to_text": "counted", "doc_to_target": "following", "target_delimiter": ""}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


def write_tasks(folder, count=8):
    (folder / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents(count)))
    choice = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label", "target_delimiter": " "}
    write_task(folder, "own_choice", "multiple_choice", **choice)
    write_task(folder, "own_cloze", "loglikelihood")
    write_task(folder, "own_text", "loglikelihood_rolling", doc_to_text="", doc_to_target="text")
    write_task(folder, "own_answer", "generate_until", generation_kwargs={"until": [",", "e"], "max_gen_toks": 6})
    group = {"group": "own_group", "task": ["own_choice", "own_cloze"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "own_group.yaml").write_text(json.dumps(group))
    return folder
