"""A resume takes the secret from the job, and a query that chooses the data is not mistaken for a signature."""

import json

import pytest

from tests.data.corpora import documents, save_jsonl
from tests.helpers import tiny
from tests.storage.signed import guarded, secrets_in
from torchtitan.checkpoint.migrate import migrate_state
from torchtitan.checkpoint.state import STATE, Progress, State
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.remote.discovery import as_stored, list_files, listing_for, still_valid
from torchtitan.data.remote.text import dataset_text
from torchtitan.data.spec import SourceSpec, source_names, training_sources
from torchtitan.errors import InputError
from torchtitan.recipe.schedule import timeline_of

pytestmark = pytest.mark.server
DOCS = documents(20)
OTHER = [text.upper() for text in DOCS]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`a/0.jsonl` and `b/0.jsonl` have one size."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, texts in {"0": DOCS[:9], "1": DOCS[9:], "a/0": DOCS, "b/0": OTHER}.items():
        save_jsonl(tmp_path / f"{name}.jsonl", texts)
    with guarded(tmp_path) as server:
        yield server


def opened(server, spec, saved=None):
    """Its text, and what a checkpoint would hold of its files."""
    listings = {spec.address: listing_for(spec, saved or {})}
    text = dataset_text(
        spec.with_listings(listings), DataConfig(cache_dir=str(server.root / f"cache-{server.secret}")), ReadOptions()
    )
    return text, json.loads(json.dumps(as_stored(listings)))


def texts(text):
    return [piece.text for shard in range(len(text.sizes)) for piece in text.open(shard, FileCursor())]


@pytest.mark.parametrize("query", ["", "sig=sigzq{0}x", "note=wordzq{0}x"])
@pytest.mark.parametrize("name", ["a/0.jsonl", "{0..1}.jsonl"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_renewed_secret_is_the_same_data(server, name, query, is_old):
    spec = SourceSpec(path=server.signed(name, query))
    saved = None
    if is_old:  # an earlier release kept the whole URLs
        saved = {spec.path: list_files(spec, excerpt=False).model_dump(mode="json", exclude={"had_queries"})}
    before, stored = opened(server, spec, saved)
    server.secret += 1
    after, stored_again = opened(server, SourceSpec(path=server.signed(name, query)), saved or stored)
    assert after.identity == before.identity and texts(after) == DOCS
    assert not secrets_in(repr([stored, stored_again, after.names]))
    accepted = still_valid(tiny(checkpoint__accept_changes="dataset"), stored)
    assert opened(server, SourceSpec(path=server.signed(name, query)), accepted)[0].identity == before.identity
    if is_old:
        assert after.identity == opened(server, SourceSpec(path=server.signed(name, "")))[0].identity


def test_a_new_password_keeps_the_list_of_files(server):
    _, stored = opened(server, SourceSpec(path=server.signed("{0..1}.jsonl", "")))
    server.secret, server.requests = 2, 0
    listing_for(SourceSpec(path=server.signed("{0..1}.jsonl", ""), path_key="data.sources[1].path"), stored)
    assert server.requests == 0


def test_sources_that_differ_in_their_query_are_other_data(server, monkeypatch):
    monkeypatch.setattr("tests.data.server._digest", lambda path: "one version")
    urls = [server.signed("0.jsonl", f"copy={copy}") for copy in "ab"]
    config = tiny(
        dataset=None,
        data__sources=f'[{{path = "{urls[0]}"}}, {{path = "{urls[1]}"}}]',
        phases=f'[{{start_step = 2, weights = {{"{urls[1]}" = 3}}}}]',
    )
    assert source_names(config) == [f"{server.url}/0.jsonl", f"{server.url}/0.jsonl#1"]
    assert timeline_of(config, 12).at(2).weights == (1, 3) and not secrets_in(to_toml(config))
    first, second = training_sources(config)
    (one, stored), (other, _) = opened(server, first), opened(server, second)
    assert (texts(one), texts(other)) == (DOCS, OTHER)
    assert first.address != second.address and one.identity != other.identity
    assert opened(server, SourceSpec(path=urls[1], path_key=first.path_key), stored)[0].identity == other.identity

    def training_on(path, held_out):
        config = tiny(dataset=None, data=path, validation__dataset_path=held_out)
        return opened(server, training_sources(config)[0])[0]

    assert texts(training_on(*urls)) == DOCS
    with pytest.raises(InputError, match="holds out all"):
        training_on(urls[0], f"{urls[0]}&sig=sigzq1x")


def test_a_stored_configuration_asks_for_the_whole_url(server, tmp_path):
    url = server.signed("0.jsonl", "copy=b")
    (tmp_path / "config.toml").write_text(stored := to_toml(tiny(dataset=None, data=url)))
    config = load_config([f"--job.config_file={tmp_path / 'config.toml'}"])
    assert config.training.dataset_path == f"{server.url}/0.jsonl" and to_toml(config) == stored
    with pytest.raises(InputError, match=r"training\.dataset_path = .* was stored without its user, password or query"):
        opened(server, training_sources(config)[0])
    config = load_config([f"--job.config_file={tmp_path / 'config.toml'}", f"--training.dataset_path={url}"])
    assert texts(opened(server, training_sources(config)[0])[0]) == OTHER and to_toml(config) == stored


def test_the_state_of_an_older_checkpoint_is_cleaned_as_it_is_read(server):
    url, template = server.signed("0.jsonl"), "See https://example.org/?page=1. {{ messages }}"
    data, row = {"sources": [{"name": url}], "dropped": [{"name": f"{url}#1"}]}, {f"data/{url}/tokens": 5}
    settings = {"data.sources": [{"path": url}], "phases": [{"weights": {url: 1}}], "data.chat_template": template}
    files = State({}, {}, settings, Progress(1, 1, 5, data=data, row=row)).files()
    state = migrate_state(State.from_files(files))
    assert secrets_in(files[STATE]) and not secrets_in(state.files()[STATE])
    assert state.progress.row == {f"data/{server.url}/0.jsonl/tokens": 5}
    assert state.settings["data.chat_template"] == template
