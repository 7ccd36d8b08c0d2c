"""What can be read from the Dockerfile, with no engine to build it."""

import re
from pathlib import PurePath

import tomli

from tests.helpers import ROOT
from torchtitan.config.loading import load_config


def test_the_image_s_user_owns_the_folders_that_the_shipped_jobs_write_to():
    (owned,) = re.findall(r"install --directory --owner trainer (.*)", (ROOT / "Dockerfile").read_text())
    config = load_config([f"--job.config_file={ROOT}/train_configs/llama3_8b.toml"])
    downloaded, written = config.model.tokenizer_path, config.job.dump_folder
    assert {PurePath(downloaded).parts[0], PurePath(written).parts[0]} <= set(owned.split())


def test_the_image_has_every_extra_and_what_the_gpu_check_imports():
    (extras,) = re.findall(r'--editable "\.\[(.*)\]"', (ROOT / "Dockerfile").read_text())
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras.split(",")) == project["optional-dependencies"].keys()
    copied = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    sources = "".join(file.read_text() for file in (ROOT / "scripts" / "gpu_check").rglob("*.py"))
    folders = {name for name in re.findall(r"^\s*from (\w+)", sources, re.MULTILINE) if (ROOT / name).is_dir()}
    assert folders | {"tests"} <= set(copied)
