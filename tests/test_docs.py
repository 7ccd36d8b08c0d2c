"""The manual names only commands, flags, keys, files and pages that exist."""

import importlib
import re
import shlex

import pytest
import tomli

from tests.helpers import ROOT
from tests.manual import blocks, prose
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.config.settings import NAMES, SECTIONS

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL, *sorted(ROOT.glob("scripts/*/README.md"))]
on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands():
    lines = [line for page in PAGES for text in blocks(page, "sh") for line in text.replace("\\\n", "").splitlines()]
    lines = [re.sub(r"--job.config_file outputs/\S+", "", line) for line in lines]  # an earlier command writes it
    for words in (shlex.split(line.partition(" > ")[0], comments=True) for line in lines):
        words = words[next(index for index, word in enumerate(words) if "=" not in word) :]
        if words[0] in ("torchtitan", "./run_llama_train.sh"):
            yield words[1:] if words[0] == "torchtitan" else ["train", *words[1:]]


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_a_command_parses(monkeypatch, words):
    def only_loading(parser, name, _, takes_flags=True):
        return add_command(parser, name, lambda arguments: loaded.append(load_config(arguments.flags)), takes_flags)

    module, loaded = importlib.import_module(f"torchtitan.commands.{words[0]}"), []
    add_command = module.add_command
    monkeypatch.setattr(module, "add_command", only_loading)
    monkeypatch.chdir(ROOT)
    run(words)
    assert loaded


@on_each_page
def test_the_job_files_load(tmp_path, page):
    (tmp_path / "base").symlink_to(ROOT / "train_configs" / "base")
    (tmp_path / "tuned.toml").symlink_to(ROOT / "train_configs" / "sweep.toml")
    for text in blocks(page, "toml"):
        if not tomli.loads(text).keys() & {"like", "sweep"}:  # a device's file, or the end of a sweep's
            (tmp_path / "job.toml").write_text(text)
            assert load_config([f"--job.config_file={tmp_path / 'job.toml'}"]).job.config_file


@on_each_page
def test_the_keys_and_files_exist(page):
    spans = set(re.findall(r"`-{0,2}([\w./-]+)[` ]", prose(page)))
    keys = {span for span in spans if span.partition(".")[0] in SECTIONS and re.fullmatch(r"\w+(\.\w+)+", span)}
    keys = {key.replace(".no_", ".") for key in keys if not key.endswith((".jsonl", "rope_"))}
    assert not keys - {*NAMES, *SECTIONS}
    folders = ("scripts/", "./scripts/", "train_configs/", "tests/", "benchmarks/", "torchtitan/kernels/")
    files = {span for span in spans if span.startswith(folders)} - {"tests/assets/c4_test"}  # the user's to supply
    assert all((ROOT / file).exists() for file in files), files


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:|\.\./\.\./actions)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text())) == {page.name for page in MANUAL}


def test_the_architecture_names_files_that_exist():
    spans = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    named = set(spans) - {"compat.py", "tests/stored/"}
    assert len(named) > 40 and not [name for name in named if not (ROOT / "torchtitan" / name).exists()]
