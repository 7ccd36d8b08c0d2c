import collections
import contextlib
import logging
import sys

import pytest
import torch
from hypothesis import settings

from tests.parity import SELECTED
from torchtitan.config.keys import PLUGIN_KEYS
from torchtitan.log import logger
from torchtitan.models.families import FAMILIES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """A command that runs in this process points the log at its test's captured output, which is then closed."""
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    yield
    logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def plugins_undone():
    """Forgets the families that plugins register, and their modules, so that a later import registers them again."""
    registries, modules = [(registry, dict(registry)) for registry in (FAMILIES, PLUGIN_KEYS)], set(sys.modules)
    yield
    for registry, before in registries:
        registry.clear()
        registry.update(before)
    for name in sys.modules.keys() - modules:
        if name.startswith(("torchtitan_plugin_", "examples")):
            del sys.modules[name]


@pytest.fixture(scope="module", autouse=True)
def plugins_of_a_file():
    with plugins_undone():
        yield


@pytest.fixture(autouse=True)
def plugins_of_a_test():
    with plugins_undone():
        yield


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")
    parser.addoption(
        "--network", action="store_true", help="also run the tests that install packages or download a model"
    )


@pytest.hookimpl(tryfirst=True)  # before -k has removed any of the cases that it counts
def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    seen, quick, slow = collections.Counter(), [], []
    for item in items:
        test, marker = item.nodeid.partition("[")[0], item.get_closest_marker("slow")
        (slow if marker and seen[test] >= marker.kwargs.get("except_first", 0) else quick).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=slow)
    items[:] = quick


def pytest_collection_finish(session):
    parametrized = [item for item in session.items if hasattr(item, "callspec")]
    SELECTED.update(id(value) for item in parametrized for value in item.callspec.params.values())


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("network") and not item.config.getoption("--network"):
        pytest.skip("needs a network; pass --network")
