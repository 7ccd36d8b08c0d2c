"""The corpora and jobs on which earlier releases wrote the positions in `old_positions.json` and `old_skips.json`.

Those positions hold digests of these bytes, so nothing here may change. The first word of each document is its name.
"""

import json
import lzma
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

_STREAM = {"data__streaming": True, "data__shuffle_buffer": 3, "seq_len": 36}


def texts(name, count):
    return [f"{name}{index} " + "the value " * (1 + index * 7 % 5) for index in range(count)]


def poems():
    return texts("poem", 70)


def _save(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def _save_texts(path, name, count):
    _save(path, [{"text": text} for text in [*texts(name, count // 2), "", *texts(name, count)[count // 2 :]]])


def _chat(index, has_tools):
    messages = [{"role": "user", "content": f"chat{index} " + "a " * (index % 7)}]
    if has_tools and index % 3 == 0:
        call = {"type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":[2,3,4]}'}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "10"}]
    return {"messages": [*messages, {"role": "assistant", "content": "the value"}]}


def save_corpora(root):
    for name, count in {"a": 60, "b": 9, "c": 30}.items():
        _save_texts(root / f"files/{name}.jsonl", name, count)
        _save_texts(root / f"split/{name.replace('b', 'b_val')}.jsonl", name, count)
    for index, count in enumerate((40, 8, 25, 12)):
        _save_texts(root / f"c4/en/c4-train.{index}.json", "efgh"[index], count)
    for index, count in enumerate((45, 20)):
        pq.write_table(pa.table({"text": texts("pq"[index], count)}), root / f"{index}.parquet", row_group_size=16)
    for index, text in enumerate(texts("t", 9)):
        (root / f"{index}.txt").write_text(text * 3)
    (root / "book").mkdir()
    (root / "book/book.txt").write_text(" ".join(f"w{index}" for index in range(11500)))
    for name, has_tools in {"tools": True, "chats": False}.items():
        for shard in range(2):
            _save(root / f"{name}/{shard}.jsonl", [_chat(index, has_tools) for index in range(shard, 90, 2)])


def jobs(root, url):
    """Returns the settings of each job, and the number of documents in its epoch."""
    chat = {"data__chat_template": "chatml", "seq_len": 299, "batch": 2, "data__shuffle_buffer": 25}
    found = {
        "files": ({"data": root / "files", "batch": 4}, 99),
        "unshuffled": ({"data": root / "files", "batch": 3, "data__shuffle": False}, 99),
        "a validation file": ({"data": root / "split", "batch": 2}, 90),
        "a text file": ({"data": root / "book", "batch": 2, "seq_len": 999, "data__shuffle_buffer": 1}, 9),
        "a copy of c4": ({"dataset": "c4", "data": root / "c4", "batch": 2}, 85),
        "JSON at a URL": ({"data": f"{url}/c4/en/c4-train.{{0..3}}.json", "batch": 6}, 85),
        "row groups at a URL": ({"data": f"{url}/{{0..1}}.parquet", "batch": 2}, 65),
        "texts at a URL": ({"data": f"{url}/{{0..8}}.txt", "batch": 2}, 9),
        "a plugin": ({"dataset": "old_poems", "batch": 3}, 70),
        "tools": (chat | {"data": root / "tools"}, 90),
        "chats": (chat | {"data": root / "chats"}, 90),
    }
    return {name: (_STREAM | {"local": job["batch"]} | job, size) for name, (job, size) in found.items()}


def save_late_corpora(root):
    """Saves copies of two corpora beside an .xz file, which 7648c65 did not list."""
    for name, records in {"files": [{"text": text} for text in texts("x", 20)], "chats": [_chat(90, False)]}.items():
        folder = shutil.copytree(root / name, root / f"late-{name}")
        (folder / "0.jsonl.xz").write_bytes(
            lzma.compress("".join(json.dumps(each) + "\n" for each in records).encode())
        )


def skipping_jobs(root):
    """Returns the jobs of `old_skips.json`. Each was saved after its step 3, and skips steps that lie further on."""
    chat = {"data__chat_template": "chatml", "seq_len": 299, "data__shuffle_buffer": 25, "data__max_lost_fraction": 1}
    text, stream = {"seq_len": 36, "data__shuffle_buffer": 3}, {"data__streaming": True}
    tools, chats = chat | {"data": root / "tools"}, chat | {"data": root / "chats"}
    found = {
        "tools": (tools, "6-7"),
        "tools in a later epoch": (tools, "20-21"),
        "tools with a split": (tools | {"validation__split": 0.2}, "6"),
        "streamed tools": (tools | stream, "5,9-10"),
        "cut tools": (tools | {"seq_len": 90}, "6-7"),
        "cut chats in a later epoch": (chats | {"seq_len": 44}, "50-51"),
        "cut streamed chats": (chats | stream | {"seq_len": 44}, "20-21"),
        "chats at another length": (chats | {"phases": "[{start_step = 5, seq_len = 199}]"}, "6"),
        "a validation file": (text | {"data": root / "split"}, "6-8"),
        "a streamed validation file": (text | stream | {"data": root / "split"}, "6-8"),
        "late text": (text | {"data": root / "late-files"}, "20-22"),
        "late streamed text": (text | stream | {"data": root / "late-files"}, "20-22"),
        "late chats": (chats | {"data": root / "late-chats"}, "9"),
    }
    return {name: job | {"batch": 2, "local": 2, "data__skip_steps": steps} for name, (job, steps) in found.items()}
