import runpy
import shutil

import pytest

from tests.helpers import ROOT
from tests.tokenizer.kinds import byte_level, save, write
from torchtitan.errors import InputError
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer


def downloader(tmp_path, monkeypatch):
    """Returns the script's `download`, for which each folder in `tmp_path` is a repository."""
    download = runpy.run_path(str(ROOT / "scripts/download_tokenizer.py"))["download"]
    monkeypatch.setitem(
        download.__globals__, "fetch", lambda name, file, _: path if (path := tmp_path / name / file).exists() else None
    )
    return download


def test_a_download_never_joins_another_tokenizer_in_its_folder(tmp_path, monkeypatch):
    save(tmp_path / "small", byte_level(300), tokenizer_config={"eos_token": "</s>"})
    write(tmp_path / "llama", for_transformers(load_tokenizer()))
    shutil.copy(DEFAULT_PATH, write(tmp_path / "llama/original", {}))
    download = downloader(tmp_path, monkeypatch)
    small, original, converted = ("small", ""), ("llama", "original"), ("llama", "")
    for number, (first, second) in enumerate([(small, original), (original, small), (small, converted)]):
        before = load_tokenizer(download(*first, target := tmp_path / str(number), None)).fingerprint
        with pytest.raises(InputError, match="a folder of its own"):
            download(*second, target, None)
        assert load_tokenizer(target).fingerprint == before
    for source in (original, converted, converted):
        download(*source, tmp_path / "both", None)
    assert load_tokenizer(tmp_path / "both").gives_same_ids(load_tokenizer())


def test_a_tokenizer_that_names_no_eos_comes_with_its_models_configuration(tmp_path, monkeypatch):
    save(tmp_path / "bare", byte_level(300), config={"eos_token_id": 1})
    save(tmp_path / "whole", byte_level(300), config={"eos_token_id": 1}, tokenizer_config={"eos_token": "</s>"})
    download = downloader(tmp_path, monkeypatch)
    assert load_tokenizer(download("bare", "", tmp_path / "a", None)).eos_id == 1
    assert not (download("whole", "", tmp_path / "b", None) / "config.json").exists()
