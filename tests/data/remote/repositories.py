"""The datasets that the local hub serves."""

import lzma
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from tests.data.corpora import documents, jsonl, save_c4, save_jsonl
from torchtitan.tokenizer.loading import DEFAULT_PATH

DOCS, HELD_OUT, LATER = documents(48), documents(8, "held"), documents(5, "later")
CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/c4-train.*.json.gz
  - split: validation
    path: en/c4-validation.*.json.gz
---
"""


def fill(root):
    for name, texts, shards in [("allenai/c4", DOCS, 3), ("allenai/c4@v2", LATER, 1)]:
        save_c4(save_c4(root / name, texts, shards), HELD_OUT, 1, split="validation")
        (root / name / "README.md").write_text(CARD)
    for name in ("tables", "lines", "packed", "zipped", "gated/original"):
        (root / "owner" / name).mkdir(parents=True)
    table = pa.table({"title": [f"Title {number}" for number in range(48)], "text": DOCS})
    pq.write_table(table, root / "owner/tables/train.parquet", row_group_size=8)
    (root / "wikimedia/wikipedia/20231101.en").mkdir(parents=True)
    pq.write_table(table, root / "wikimedia/wikipedia/20231101.en/train-0.parquet")
    card = "---\nconfigs:\n- config_name: 20231101.en\n  data_files: 20231101.en/train-*\n---\n"
    (root / "wikimedia/wikipedia/README.md").write_text(card)
    (root / "owner/lines/train.txt").write_text("\n".join(DOCS))
    (root / "owner/packed/train.jsonl.xz").write_bytes(lzma.compress(jsonl(DOCS).encode()))
    with zipfile.ZipFile(root / "owner/zipped/train.zip", "w") as archive:  # which only `datasets` reads
        archive.writestr("train.jsonl", jsonl(DOCS))
    for part in range(2):
        save_jsonl(root / f"owner/nested/data/train/{part}/a b#.jsonl", DOCS[24 * part :][:24])
    save_jsonl(root / "owner/listable/train.jsonl", documents(9000))
    shutil.copy(DEFAULT_PATH, root / "owner/gated/original")
    shutil.copytree(root / "owner/gated/original", root / "owner/mirrored")
    return root
