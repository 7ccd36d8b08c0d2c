"""Streams in whole jobs: recipes, old checkpoints, and the ways in which a job ends."""

import contextlib
import json
import os
import resource
import shutil
import signal
import threading

import numpy as np
import pytest

from tests.data.corpora import Reader, documents, on_text, save_jsonl, sources, tokenizer, tokens_of
from tests.helpers import ROOT, flags, tiny
from tests.jobs import SAVING, attempt, finish, saved
from torchtitan.commands.main import run
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.data import register_dataset
from torchtitan.data.saved_position import SavedData
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.rule import FIRST_RULE
from torchtitan.training.feed import open_feed
from torchtitan.training.step import TrainStep

TEXTS = {name: documents(150, name) for name in "abc"}
PHASES = (
    "[{start_step = 3, global_batch_size = 24, weights = {b = 3}},"
    "{start_step = 5, global_batch_size = 12, seq_len = 72, weights = {a = 0, c = 1}}]"
)
SIZES = [12, 12, 24, 24, 12, 12]


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    for name, texts in TEXTS.items():
        for index, part in enumerate((texts[:100], texts[100:110], texts[110:])):
            save_jsonl(folder / name / f"{index}.jsonl.gz", part)
    return {name: {"path": folder / name, "name": name} for name in TEXTS}


def job_of(*entries, **changes):
    return on_text(data__sources=sources(*entries), data__streaming=True, data__shuffle_buffer=20, **changes)


@pytest.fixture(scope="module")
def staged(streams):
    return job_of(streams["a"], streams["b"], streams["c"] | {"weight": 0}, phases=PHASES)


def read(case, sizes):
    reader, steps = Reader(**case), []
    for reader.size in sizes:
        steps.append(reader.windows().tokens.tolist())
    return steps


def show(capsys, step, **case):
    capsys.readouterr()
    assert run(["data", "show", "--step", str(step), "--json", *flags(**SAVING | case)]) == 0
    return json.loads(capsys.readouterr().out)["samples"]


def test_phases_cut_each_streams_one_sequence_into_other_samples(staged, tmp_path, capsys):
    case, found = staged | {"data__shuffle": False}, {name: [] for name in TEXTS}
    for step, samples in enumerate(read(case, SIZES), 1):
        shown = show(capsys, step, dump=tmp_path, **case)
        assert [sample["token_ids"] for sample in shown] == samples
        for sample in shown:
            found[sample["source"]] += sample["token_ids"]
    assert [len(tokens) for tokens in found.values()] == [24 * 37, 48 * 37 + 18 * 73, 6 * 73]
    for name, tokens in found.items():
        assert tokens == (tokens_of(TEXTS[name]) * 3)[: len(tokens)]


def test_skipped_steps_leave_out_just_their_samples(streams):
    case = job_of(streams["a"], streams["b"] | {"weight": 0.05})
    whole = read(case, [12] * 8)
    assert read(case | {"data__skip_steps": "2,4-6"}, [12] * 4) == [whole[step - 1] for step in (1, 3, 7, 8)]


@pytest.mark.slow
def test_data_show_goes_on_from_a_checkpoint_and_names_each_record(staged, tmp_path, capsys):
    case = staged | {"data__skip_steps": "3"}
    finish(tmp_path, **case, steps=2)
    for step in (1, 3, 6):
        shown = show(capsys, step, dump=tmp_path, **case)
        assert [sample["token_ids"] for sample in shown] == read(case, SIZES)[step - 1]
        for sample in shown:
            assert len(sample["documents"]) == 1 + sample["token_ids"][1:].count(tokenizer().bos_id)
            for document in sample["documents"][1:-1]:
                first = {"0": 0, "1": 100, "2": 110}[os.path.basename(document["file"])[0]]
                assert TEXTS[sample["source"]][first + document["record"] - 1] in sample["text"]


def test_a_stream_goes_on_when_a_source_is_added_before_it(streams):
    alone, joined = Reader(**job_of(streams["a"])), Reader(**job_of(streams["b"], streams["a"]))
    alone.steps(3)
    joined.mixture.restore(alone.state())
    assert (joined.steps(2)[:, 1::2].ravel() == alone.steps(1).ravel()).all()


def samples_after(world, config, data, steps):
    """This rank's, with a save and a resume before each step."""
    own_tokenizer, found = load_tokenizer(config.model.tokenizer_path).with_rule(FIRST_RULE), []  # as a resume does
    recipe = runnable_recipe(config, world.size, own_tokenizer.vocab_size)
    meshes = Meshes(recipe.layout, "cpu")
    for count in steps:
        feed = open_feed(recipe, own_tokenizer, meshes, world, data)
        feed.restore(data.state, data.state.get("step", 2), data.fingerprint)
        for _ in range(count):
            ((tokens, _, labels),) = feed.next().local_batches
            found.append(np.concatenate([tokens, labels[:, -1:]], axis=1))
        data = SavedData(json.loads(json.dumps(feed.state())), feed.fingerprint)
    return np.array(found)


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1-streams", tmp_path / "copy"))
    with open("run/checkpoint/step-2/state.json") as state:
        progress = json.load(state)["progress"]
        return SavedData(progress["data"], progress["dataset"])


@pytest.mark.slow
def test_a_checkpoint_of_version_1_goes_on_alike_on_any_ranks_and_through_resumes(old):
    config = load_config(["--job.config_file=run/config.toml"])
    (expected,) = run_ranks(1, "cpu", samples_after, config, old, [14])
    config = replace(config, {"training.local_batch_size": 2, "training.dataloader.num_workers": 2})
    assert (np.concatenate(run_ranks(2, "cpu", samples_after, config, old, [5, 9]), axis=1) == expected).all()


def test_a_checkpoint_of_version_1_takes_skipped_steps_and_a_new_source(old, streams, capsys):
    def shown(step, *more):
        assert run(["data", "show", f"--step={step}", "--json", "--job.config_file=run/config.toml", *more]) == 0
        return [(sample["source"], sample["token_ids"]) for sample in json.loads(capsys.readouterr().out)["samples"]]

    assert shown(9, "--data.skip_steps=4-5") == shown(11)
    mixture = sources({"path": "files", "weight": 2}, {"dataset": "c4", "path": "c4"}, streams["a"])
    samples = shown(3, f"--data.sources={mixture}")
    assert {source for source, _ in samples} == {"files", "c4", "a"}
    assert all(sample in shown(3) for sample in samples if sample[0] != "a")


class AfterStep:
    """A `tamper` that acts once, on every rank."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    @contextlib.contextmanager
    def __call__(self, world):
        take_step = TrainStep.__call__

        def call(step, batch):
            result = take_step(step, batch)
            if step.done == self.step:
                self.action(world)
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TrainStep, "__call__", call)
            yield


class Overwrite:
    def __init__(self, path, content):
        self.path, self.content = path, content

    def __call__(self, world):
        self.path.write_text(self.content)


@pytest.mark.slow
@pytest.mark.parametrize(("content", "layout"), [("", {}), ('{"text": "other"}\n', {"shard": 2})])
def test_a_file_that_is_emptied_or_replaced_stops_the_job_by_name_after_a_save(tmp_path, content, layout):
    path = save_jsonl(tmp_path / "a.jsonl", TEXTS["a"])
    case = on_text(data=path, data__streaming=True, steps=99, checkpoint__interval=99, **layout)
    ran = attempt(tmp_path, AfterStep(2, Overwrite(path, content)), **case)
    assert ran.status == 1 and str(path) in ran.error
    assert len(saved(tmp_path)) == 1


def hanging_poems():
    for number in range(10**6):
        if number == 600:
            threading.Event().wait()
        yield f"Poem {number}"


def signal_the_last_rank(world):
    if world.rank == world.size - 1:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()


class Hanging(AfterStep):
    def __call__(self, world):
        register_dataset("poems", hanging_poems)
        return super().__call__(world)


@pytest.mark.slow
def test_a_reader_that_hangs_on_one_rank_lets_a_signal_to_another_or_the_timeout_end_the_job(tmp_path):
    case = on_text(dataset="poems", data__shuffle_buffer=1, steps=99, shard=2, layers=1, checkpoint__interval=99)
    ran = attempt(tmp_path / "signal", Hanging(8, signal_the_last_rank), **case)
    assert ran.status == 0 and "Stopped on request" in ran.log
    ran = attempt(tmp_path / "timeout", Hanging(0, None), **case, comm__train_timeout_seconds=3)
    assert ran.status == 1 and ran.error.startswith("rank 0 stopped responding")
    assert len(saved(tmp_path / "signal")) == len(saved(tmp_path / "timeout")) == 1


def under_a_low_limit(world, config):
    resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
    recipe = runnable_recipe(config, 1, 2256)
    feed = open_feed(recipe, tokenizer(), Meshes(recipe.layout, "cpu"), world)
    feed.next()
    return feed.metrics()


@pytest.mark.slow
def test_more_readers_than_descriptors(tmp_path):
    entries = [{"path": tmp_path / str(source), "name": str(source)} for source in range(20)]
    texts = documents(300, words=(1, 2))
    for source in range(20):
        for shard in range(16):
            save_jsonl(tmp_path / f"{source}/{shard}.jsonl.gz", texts)
    (metrics,) = run_ranks(1, "cpu", under_a_low_limit, tiny(**job_of(*entries, batch=4100, local=4100)))
    assert [metrics[f"data/{source}/tokens"] for source in range(20)] == [205 * 36] * 20
