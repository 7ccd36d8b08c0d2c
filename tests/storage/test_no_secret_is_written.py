"""Plants a secret in every key and argument that takes text, and searches all output and all files for it."""

import argparse
import importlib
import importlib.util
import json
import math
import pkgutil
import socket
import sys
import time
from typing import get_args, get_origin

import pytest

from tests.data.corpora import documents, save_jsonl
from tests.data.server import Outage
from tests.helpers import TINY, curve, flags, rows, started
from tests.storage.signed import command, guarded, secrets_in, secrets_under
from torchtitan import commands
from torchtitan.commands.main import run
from torchtitan.config.fields import Section
from torchtitan.config.keys import KEYS, bare_type
from torchtitan.runtime import network

pytestmark = pytest.mark.server
JOB = TINY | {"training.dataset": None, "model.vocab_size": None, "model.n_layers": 1, "training.steps": 2}
JOB |= {"metrics.log_freq": 1, "lr_scheduler.total_steps": 6, "data.cache_dir": "cache", "data.shuffle_buffer": 8}
TEXT_FOR_THE_MODEL = ("prompt", "system", "special_token", "special_tokens", "bos_token", "eos_token")
PLUGIN = """
import logging
from torchtitan.data import register_dataset

def load(path):
    logging.getLogger("library").warning("Opening %s", path)
    raise KeyError(path.partition("//")[2])

register_dataset("faulty", load)
"""
FAILS_ONCE = """
import os
from torchtitan.training.step import TrainStep

take_step = TrainStep.__call__

def failing(self, batch):
    if self.done == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ConnectionError(f"Lost {os.environ['URL']}")
    return take_step(self, batch)

TrainStep.__call__ = failing
"""


def planted(kind, url):
    """Each value of that type, in TOML, that has `url` in one of its places for text."""
    kind = bare_type(kind)
    if kind is str:
        yield json.dumps(url)
    elif get_origin(kind) is list:
        yield from (f"[{value}]" for value in planted(get_args(kind)[0], url))
    elif get_origin(kind) is dict:
        yield f"{{{json.dumps(url)} = 1}}"
    elif isinstance(kind, type) and issubclass(kind, Section):
        start = "start_step = 2, " if "start_step" in kind.model_fields else ""
        for name, field in kind.model_fields.items():
            yield from (f"{{{start}{name} = {value}}}" for value in planted(field.annotation, url))


def planted_keys(url):
    """A new key of the schema is found here, whether or not it is meant for a location."""
    for name, field in KEYS.items():
        for value in planted(field.annotation, url):
            yield f"--{name}={url if value == json.dumps(url) else value}"


def all_commands():
    """Each command's words, with its parser."""
    root = argparse.ArgumentParser()
    registry = root.add_subparsers()
    for module in pkgutil.iter_modules(commands.__path__):
        getattr(importlib.import_module(f"{commands.__name__}.{module.name}"), "register", id)(registry)
    waiting = [((), root)]
    for words, parser in waiting:
        if groups := [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]:
            waiting += [((*words, name), each) for name, each in groups[0].choices.items()]
        else:
            yield words, parser


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("0", "1", "a/0", "b/0", "held", "other"):
        save_jsonl(tmp_path / f"served/{name}.jsonl", documents(60, name.replace("/", "-")))
    (tmp_path / "served/broken.jsonl").write_text('{"text": "one"}\n{"text"\n')
    (tmp_path / "work").mkdir()
    for name in ("XDG_CACHE_HOME", "TMPDIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "work"))
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with guarded(tmp_path / "served") as server:
        yield server


@pytest.fixture
def checked(tmp_path):
    """Runs a command, and fails if it prints a secret or leaves one in a file."""

    def checked(*words, status=None):
        ran = command(tmp_path / "work", *words)
        assert not secrets_in(ran.output), words
        assert not secrets_under(tmp_path / "work"), words
        assert ran.status == status or status is None, ran.output
        return ran.output

    return checked


def test_no_key_is_shown_with_its_secret(server, capsys):
    keys = list(planted_keys(server.signed("0.jsonl")))
    names = {key.partition("=")[0] for key in keys}
    assert {"--training.dataset_path", "--data.sources", "--phases", "--checkpoint.folder", "--job.plugins"} <= names
    for key in keys:
        for words in (["check"], ["show"], ["show", "--json"]):
            run(["config", *words, key])
            assert not secrets_in("".join(capsys.readouterr())), (key, words)


@pytest.mark.slow
def test_no_key_leaks_from_a_job(server, checked):
    for number, key in enumerate(planted_keys(server.signed("0.jsonl"))):
        job = flags(JOB, steps=1, dump=f"run-{number}", job__save_config_file="job.json", job__print_config=True)
        checked("train", *job, key)


@pytest.mark.slow
def test_a_run_and_every_command_on_it(server, checked, tmp_path):
    work = tmp_path / "work"

    def job(**changes):
        paths = [
            server.signed("{0..1}.jsonl", ""),
            *(server.signed("0.jsonl", f"copy={copy}&sig=sigzq{{0}}x") for copy in "ab"),
        ]
        settings = {
            "data__sources": f"[{', '.join(f'{{path = {json.dumps(path)}}}' for path in paths)}]",
            "phases": f"[{{start_step = 2, weights = {{{json.dumps(paths[2])} = 2}}}}]",
            "validation__sources": f"[{{path = {json.dumps(server.signed('other.jsonl'))}}}]",
            "validation__dataset_path": server.signed("held.jsonl"),
            "job__description": f"on {server.signed('0.jsonl')}",
        }
        settings |= {"validation__enable": True, "validation__steps": 1, "checkpoint__enable": True, "dump": "run"}
        settings |= {
            "metrics__enable_tensorboard": True,
            "job__save_config_file": "job.json",
            "job__print_config": True,
        }
        return flags(JOB, **settings | changes)

    checked("train", *job(steps=6, dump="whole"), status=0)
    checked("train", *job(metrics__enable_wandb=bool(importlib.util.find_spec("wandb"))), status=0)
    expired, server.secret = job(steps=4), 2
    assert "403" in checked("train", *expired, status=2)
    assert "stored without its user" in checked(
        "train", "--job.config_file=run/config.toml", "--training.steps=4", status=2
    )
    log = checked("train", *job(steps=4, data__cache_dir="empty"), status=0)
    assert "Resuming" in log and server.url not in "".join(line for line in log.splitlines() if "Changed since" in line)
    server.secret = 3
    checked("train", "--ranks=2", *job(steps=6, local=6, fault_tolerance__enable=True), status=0)
    for resumed, whole in zip(curve(work / "run"), curve(work / "whole"), strict=True):
        assert resumed == pytest.approx(whole, rel=1e-4)
    assert {f"data/{server.url}/0.jsonl#2/tokens", f"val/{server.url}/held.jsonl/loss"} <= rows(work / "run")[6].keys()

    step, url = "run/checkpoint/step-6", server.signed("0.jsonl")
    working = {
        ("train",): job(dump="seed", checkpoint__create_seed_checkpoint=True),
        ("config", "check"): job(),
        ("config", "show"): job(),
        ("config", "schema"): [],
        ("checkpoint", "list"): ["run"],
        ("checkpoint", "verify"): ["run"],
        ("checkpoint", "export"): [step, "exported"],
        ("checkpoint", "import"): ["exported", "imported/step-0"],
        ("checkpoint", "average"): ["run/checkpoint/step-4", step, "--output=averaged/step-0"],
        ("data", "show"): ["--step=3", "--json", *job(steps=6)],
        ("doctor",): job(steps=8),
        ("estimate",): ["--ranks=1", "--device=H100", *job()],
        ("eval",): [f"--checkpoint={step}", f"--data={url}", "--json"],
        ("generate",): [
            f"--checkpoint={step}",
            "--prompt=a",
            "--max-new-tokens=1",
            "--job.config_file=run/config.toml",
        ],
        ("plan",): ["--ranks=1", "--device=H100", "--top=1", *job()],
        ("replay",): ["--checkpoint=run/checkpoint/step-4", "--steps=2", *job(steps=6)],
        ("report",): ["run", "whole", "--json"],
        ("tokenize",): [tmp_path / "served/0.jsonl", "--output=tokens"],
        ("tokenizer", "train"): [url, "--vocab-size=270", "--output=tokenizer"],
        ("verify",): ["--ranks=1", *job(dump="verified", validation__enable=False)],
    }
    parsers = dict(all_commands())
    assert working.keys() == parsers.keys()
    for words, arguments in working.items():
        checked(*words, *arguments, status=0)

    # Each argument that takes text fails in its own way when it is given a URL.
    url = server.signed("absent.jsonl")
    for words, arguments in working.items():
        for action in parsers[words]._actions:
            if action.nargs == 0 or action.choices or action.dest in TEXT_FOR_THE_MODEL:
                continue
            if not action.option_strings:
                at = [each for each in parsers[words]._actions if not each.option_strings].index(action)
                checked(*words, *arguments[:at], url, *arguments[at + 1 :])
            elif action.type is None or action.dest == "output":
                checked(*words, *arguments, f"{action.option_strings[0]}={url}")


@pytest.mark.slow
def test_failures(server, checked, tmp_path):
    def train(url, status, **changes):
        return checked("train", *flags(JOB, data=url, **changes), status=status)

    assert f"{server.url}/absent.jsonl" in train(server.signed("absent.jsonl"), 2)
    assert f"{server.url}/broken.jsonl, line 2" in train(server.signed("broken.jsonl"), 2)
    train(f"zip://0.jsonl::{server.signed('absent.zip')}", 2)
    train(server.signed("0.jsonl").replace("http:", "unheard:"), 2)
    checked("train", "--ranks=2", *flags(JOB, data=server.signed("broken.jsonl"), local=6), status=2)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    output = train(server.signed("0.jsonl"), 1, dataset="faulty", plugins=tmp_path / "plugin.py")
    assert "Traceback" in output and f"Opening {server.url}/0.jsonl" in output
    server.outage = Outage(server.requests, math.inf, None)
    assert "Trying again" in train(server.signed("0.jsonl"), 1)


@pytest.mark.slow
def test_the_rendezvous_store_holds_no_secret(server, tmp_path):
    """The job has failed once, so the store also holds a cause that quotes the URL."""
    (tmp_path / "plugin.py").write_text(FAILS_ONCE)
    with socket.create_server((network.LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    url, plugins = server.signed("0.jsonl"), f"tests.runtime.listening,{tmp_path / 'plugin.py'}"
    job = flags(
        JOB,
        data=url,
        steps=3,
        dump=tmp_path / "work/run",
        plugins=plugins,
        data__cache_dir=tmp_path / "work/cache",
        job__description=f"on {url}",
    )
    words = [sys.executable, "-m", "torchtitan", "train", "--nodes=1:2", f"--rendezvous={network.LOOPBACK}:{port}"]
    # The launcher's socket has a short limit on its path.
    with started([*words, *job], HELD=str(tmp_path), URL=url, TMPDIR="/tmp") as process:
        while not any(tmp_path.glob("held-*")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        store = network.connect_store(network.LOOPBACK, port, 30)
        keys = store.list_keys()
        held = b"\n".join([*map(str.encode, keys), *store.multi_get(keys)])
        (tmp_path / "go").touch()
        output, _ = process.communicate(timeout=200)
    assert process.returncode == 0 and f"Lost {server.url}/0.jsonl".encode() in held, output
    assert not secrets_in(held) and not secrets_in(output) and not secrets_under(tmp_path / "work")


def test_the_report_of_an_older_run(server, tmp_path, capsys):
    url, folder = server.signed("0.jsonl"), tmp_path / "old"
    folder.mkdir()
    (folder / "config.toml").write_text(f'[[data.sources]]\npath = "{url}"\n[[phases]]\nweights = {{ "{url}" = 1 }}\n')
    row = {"step": 1, "loss": 2.0, f"data/{url}/tokens": 9, f"val/{url}/loss": 3.0, "val_loss": 3.0}
    (folder / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    (folder / "recoveries.jsonl").write_text(json.dumps({"step": 1, "cause": f"Cannot read {url}: no."}) + "\n")
    assert run(["report", str(folder), "--json"]) == 0
    output, page = capsys.readouterr().out, (folder / "report.html").read_text()
    assert json.loads(output)["runs"][0]["scores"] == {f"val/{server.url}/0.jsonl/loss": 3.0}
    assert f"{server.url}/0.jsonl" in page and not secrets_in(output + page)


@pytest.mark.slow
def test_a_replay_takes_the_secrets_from_a_flag_or_the_jobs_file(server, checked, tmp_path):
    url, replay = server.signed("0.jsonl"), ["replay", "--checkpoint=run/checkpoint/step-1", "--steps=1"]
    sources = f"[{{path = {json.dumps(url)}}}]"
    job = flags(JOB, data__sources=sources, dump="run", checkpoint__enable=True, checkpoint__interval=1)
    job.append(f"--phases=[{{start_step = 2, weights = {{{json.dumps(url)} = 2}}}}]")
    checked("train", *job, status=0)
    assert "stored without its user" in checked(*replay, status=2)
    assert "OK: " in checked(*replay, *job, status=0)
    (tmp_path / "job.toml").write_text(f"[data]\nsources = {sources}")
    assert "OK: " in checked(*replay, f"--job.config_file={tmp_path / 'job.toml'}", status=0)
    checked(*replay, f"--checkpoint={server.signed('absent')}", status=2)
