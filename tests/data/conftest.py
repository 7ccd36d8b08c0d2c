import logging

import pytest

from torchtitan.log import logger


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return caplog
