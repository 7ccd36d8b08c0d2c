"""Makes a corpus from a Debian package: `python -m benchmarks.corpora NAME FOLDER [--root DIR]`.

It writes `train.jsonl`, `held_out.jsonl` and a `tokenizer` of 4,096 tokens. The text is cut at paragraphs into
documents of about 1,000 characters, which are shuffled, and 300 are held out. The package must be installed, or
unpacked under `--root` with `dpkg -x`.
"""

import argparse
import gzip
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

CHARACTERS, HELD_OUT, VOCABULARY = 1000, 300, 4096


def dictionary(root: Path) -> Iterator[str]:
    """The GNU Collaborative International Dictionary of English, without its pronunciations and source tags."""
    text = gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes()).decode("cp1252")
    text = re.sub(r"\[(1913 Webster|Webster 1913|WordNet|PJC)[^\]]*\]|\\[^\\\n]*\\|[{}]", "", text)
    return (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))


def perl_manual(root: Path) -> Iterator[str]:
    for file in sorted(root.glob("usr/share/perl/*.*.*/pod/*.pod")):
        yield from file.read_text("utf-8", "replace").split("\n\n")


def kernel_manual(root: Path) -> Iterator[str]:
    for file in sorted(root.glob("usr/share/doc/linux-doc-*/Documentation/**/*.rst.gz")):
        if "translations" not in file.parts:
            yield from gzip.decompress(file.read_bytes()).decode().split("\n\n")


PARAGRAPHS = {"dict-gcide": dictionary, "perl-doc": perl_manual, "linux-doc": kernel_manual}


def documents(paragraphs: Iterator[str]) -> Iterator[str]:
    text = ""
    for paragraph in filter(str.strip, paragraphs):
        text += paragraph + "\n"
        if len(text) >= CHARACTERS:
            yield text
            text = ""


def data_flags(corpus: Path) -> list[str]:
    """Returns the flags with which a job trains and validates on a corpus that this module made."""
    return [
        f"--model.tokenizer_path={corpus / 'tokenizer'}",
        f"--training.dataset_path={corpus / 'train.jsonl'}",
        f"--data.cache_dir={corpus / 'cache'}",
        "--validation.enable",
        f"--validation.dataset_path={corpus / 'held_out.jsonl'}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=PARAGRAPHS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--root", type=Path, default=Path("/"))
    arguments = parser.parse_args()
    try:
        texts = list(dict.fromkeys(documents(PARAGRAPHS[arguments.package](arguments.root))))
    except FileNotFoundError:
        texts = []
    if not texts:
        parser.error(f"{arguments.package} is not under {arguments.root}")
    random.Random(0).shuffle(texts)
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("held_out", texts[:HELD_OUT]), ("train", texts[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        print(f"{name}: {len(part):,} documents, {sum(len(text.encode()) for text in part) / 1e6:.1f} MB")
    words = ["tokenizer", "train", folder / "train.jsonl", f"--vocab-size={VOCABULARY}", "--overwrite"]
    subprocess.run([sys.executable, "-m", "torchtitan", *words, "--output", folder / "tokenizer"], check=True)


if __name__ == "__main__":
    main()
