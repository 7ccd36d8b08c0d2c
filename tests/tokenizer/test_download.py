import runpy
import shutil

import pytest

from tests.helpers import ROOT
from tests.tokenizer.kinds import byte_level, save, write
from torchtitan.errors import InputError
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer


def test_a_download_never_joins_another_tokenizer_in_its_folder(tmp_path, monkeypatch):
    save(tmp_path / "small", byte_level(300), tokenizer_config={"eos_token": "</s>"})
    write(tmp_path / "llama", for_transformers(load_tokenizer()))
    shutil.copy(DEFAULT_PATH, write(tmp_path / "llama/original", {}))
    download = runpy.run_path(str(ROOT / "scripts/download_tokenizer.py"))["download"]
    monkeypatch.setitem(
        download.__globals__, "fetch", lambda name, file, _: path if (path := tmp_path / name / file).exists() else None
    )
    small, original, converted = ("small", ""), ("llama", "original"), ("llama", "")
    for number, (first, second) in enumerate([(small, original), (original, small), (small, converted)]):
        before = load_tokenizer(download(*first, target := tmp_path / str(number), None)).fingerprint
        with pytest.raises(InputError, match="a folder of its own"):
            download(*second, target, None)
        assert load_tokenizer(target).fingerprint == before
    for source in (original, converted, converted):
        download(*source, tmp_path / "both", None)
    assert load_tokenizer(tmp_path / "both").gives_same_ids(load_tokenizer())
