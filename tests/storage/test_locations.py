"""What is left of a location when it is printed, and which names are asked of the hub."""

import logging

import pytest

from tests.data.server import serving
from tests.helpers import flags
from tests.storage.signed import command
from torchtitan.checkpoint.interop import hub
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.recipe import from_checkpoint
from torchtitan.redaction import public, public_values, remember_secrets, without_known_secrets, without_secrets

SIGNED = {
    "https://me:pw@host:80/a.jsonl?sig=x/y&b=1": "https://host:80/a.jsonl",
    "https://t0ken@host/{0..3}.jsonl": "https://host/{0..3}.jsonl",
    "https://me:p@ss@host/a#access_token=1": "https://host/a",
    "https://me@mail.org:pw@host?x": "https://host",
    "https://host/a?x=1#2": "https://host/a#2",
    "https:/me:pw@host/a?x=1": "https:/host/a",
    "http://me:pw@[::1]:80/a@b?x": "http://[::1]:80/a@b",
    "s3://KEY:ab/c+d@bucket/part-?.jsonl?versionId=3": "s3://bucket/part-?.jsonl",
    "zip://a.txt::https://me:pw@host/a.zip?x=1": "zip://a.txt::https://host/a.zip",
    "simplecache::zip://a::sftp://me:pw@host:22/a.zip": "simplecache::zip://a::sftp://host:22/a.zip",
}
PLAIN = [
    *("data/a?.txt", "me@host/a", "owner/name@v1:en:train", "hf://datasets/owner/name@v1/*.parquet"),
    *("http://host:80/a@b", "s3://bucket/part-??.jsonl", "abfs://container@account.net/a", "file:///a@b/c"),
]


@pytest.mark.parametrize(("location", "expected"), [*SIGNED.items(), *zip(PLAIN, PLAIN, strict=True)])
def test_the_public_form(location, expected, caplog):
    assert public(location) == public(expected) == expected
    assert str(InputError(f"Cannot read {location}: no. See '{location}'.")) == (
        f"Cannot read {expected}: no. See '{expected}'."
    )
    assert shown([{"path": location}]) == repr([{"path": expected}])
    with caplog.at_level(logging.INFO, logger.name):
        logger.info("Reading %s.", location)
    assert caplog.messages == [f"Reading {expected}."]


def test_a_long_value_is_cleaned_before_it_is_cut():
    assert shown(f"https://me:{'p' * 99}@host/a") == "'https://host/a'"


def test_a_secret_outside_its_url():
    remember_secrets(
        {"path": ["https://someone:pass word 17@host/a.jsonl?X-Amz-Signature=0123abcd%2F&split=validation"]}
    )
    assert without_secrets("Bad bucket 'someone:pass word 17@host'") == "Bad bucket 'host'"
    assert without_secrets("0123abcd/ is wrong for validation") == "*** is wrong for validation"
    assert (
        without_secrets("Max retries exceeded with url: /b?k=v (refused)")
        == "Max retries exceeded with url: /b (refused)"
    )
    assert without_known_secrets(document := "Read https://other.org/?page=2") == document


def test_a_user_with_no_password_is_not_masked_as_a_word():
    remember_secrets("sftp://research@host/corpus")
    assert without_secrets("our research at sftp://research@host/corpus") == "our research at sftp://host/corpus"


@pytest.mark.parametrize("location", ["owner/name", "hf://owner/name"])
def test_both_forms_of_a_hub_id_give_the_models_sizes_before_the_job_starts(tmp_path, monkeypatch, location):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(hub, "download", lambda *_: tmp_path)
    monkeypatch.setattr(from_checkpoint, "read_sizes", lambda file: {"from": file})
    assert from_checkpoint.checkpoint_sizes(location) == {"from": tmp_path / "config.json"}


def test_the_metrics_of_an_older_run_stay_apart():
    row = {"val/https://me:pw@host/a?s=1/2/loss": 1, "val/https://host/a?s=3/loss": 2, "step": 3}
    assert public_values(row) == {"val/https://host/a/loss": 1, "val/https://host/a#1/loss": 2, "step": 3}


@pytest.mark.parametrize(
    "path", ["runs/llama", "outputs/small", "data/c4", "mine/step-100", "mine/a.jsonl", "up/llama"]
)
def test_a_relative_path_from_the_wrong_folder_is_no_hub_id(tmp_path, monkeypatch, path):
    for folder in ("up/llama", "here"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert not hub.is_hub_id(path) and SourceSpec("c4", path).hub_name is None
    assert hub.is_hub_id(f"hf://{path}") and SourceSpec(path).hub_name.repository == path
    assert hub.is_hub_id("Qwen/Qwen3-0.6B") and SourceSpec("c4", "mirror/c4").hub_name.repository == "mirror/c4"


@pytest.mark.slow
@pytest.mark.server
def test_the_hub_hears_nothing_of_such_a_path(tmp_path):
    (tmp_path / "hub/runs/llama").mkdir(parents=True)
    with serving(tmp_path / "hub") as server:
        for words in (
            ["train", *flags(checkpoint__initial_load_path="runs/llama")],
            ["train", *flags(dataset="c4", data="runs/llama", model__vocab_size=None)],
            ["generate", "--checkpoint=runs/llama", "--prompt=a"],
        ):
            ran = command(tmp_path, *words, **server.environment)
            assert ran.status == 2 and "runs/llama" in ran.output and not server.log, ran.output
