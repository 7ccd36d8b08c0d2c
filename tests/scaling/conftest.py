import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """The plot of a table goes to ./outputs."""
    monkeypatch.chdir(tmp_path)
