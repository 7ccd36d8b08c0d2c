"""An install with no extra. The `dev` extra brings many packages, any of which could hide a missing dependency."""

import ast
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.data.corpora import documents, save_jsonl
from tests.data.server import serving
from tests.helpers import ROOT, assert_refused, flags, rows, run
from tests.installs import PROJECT, brought_by, python_with


def imported_packages():
    for file in (ROOT / "torchtitan").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_import_is_a_dependency_or_in_an_extra_for_users():
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    brought = brought_by(PROJECT["dependencies"]).keys() | {
        canonicalize_name(Requirement(line).name) for line in extras
    }
    owners = {"fla": ["fla-core"], **metadata.packages_distributions()}  # the tests do not install that extra
    packages = set(imported_packages()) - {"torchtitan", *sys.stdlib_module_names}
    assert {name for name in packages if not brought & {*map(canonicalize_name, owners.get(name, [name]))}} == set()


@pytest.fixture(scope="module")
def plain_python(tmp_path_factory):
    return python_with(tmp_path_factory.mktemp("plain"), PROJECT["dependencies"])


@pytest.mark.slow
@pytest.mark.server
def test_it_streams_from_a_url_saves_and_writes_tensorboard(plain_python, tmp_path):
    save_jsonl(tmp_path / "part.jsonl", documents(200))
    job = {"dataset": None, "model__vocab_size": None, "steps": 2, "metrics__log_freq": 1, "dump": tmp_path / "run"}
    job |= {"checkpoint__enable": True, "metrics__enable_tensorboard": True}
    with serving(tmp_path) as server, serving(tmp_path) as hub:
        words = flags(**job, data=f"{server.url}/part.jsonl")
        result = run([plain_python, "-m", "torchtitan", "train", *words], **hub.environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(rows(tmp_path / "run")) == [1, 2] and server.fetched
    assert list(tmp_path.glob("run/**/events.out.*")) and (tmp_path / "run/checkpoint/step-2").is_dir()


@pytest.mark.slow
def test_a_job_that_needs_an_extra_names_it(plain_python, tmp_path):
    words = flags(model__converters="float8", quantize__linear__float8__emulate=True, dump=tmp_path)
    assert_refused(run([plain_python, "-m", "torchtitan", "train", *words]), "`float8` extra")
