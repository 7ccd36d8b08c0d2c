"""What a sweep decides before any trial starts: which trials there are, their folders, and its refusals."""

import re

import pytest

from tests.sweep.sweeps import RATES, refusal, swept, write_sweep
from torchtitan.api.jobs import make_config
from torchtitan.commands import sweep as command
from torchtitan.commands.main import run
from torchtitan.config.loading import assumed_device
from torchtitan.errors import InputError
from torchtitan.sweep.trials import Sweep

TEXT = "".join(f"Line {number} of a small corpus.\n" for number in range(200))


@pytest.fixture(autouse=True)
def no_fork_server(monkeypatch):
    monkeypatch.setattr(command, "start_fork_server", lambda preload: None)


def folders(capsys, *words):
    return [trial["folder"] for trial in swept(capsys, "--check", *words)["trials"]]


def on_text(folder):
    (folder / "text.txt").write_text(TEXT)
    return {"training__dataset": None, "training__dataset_path": str(folder / "text.txt"), "model__vocab_size": None}


def test_variants_are_crossed_with_the_grid_in_either_spelling(tmp_path, capsys):
    groups = [{"match": "norm", "weight_decay": 0.0}]
    variants = [{"model": {"dim": 16}}, {"model.dim": 32, "optimizer.groups": groups}]
    file = write_sweep(tmp_path, {"optimizer": {"lr": [1e-3, 1e-2]}, "debug.seed": [5]}, variants)
    trials = swept(capsys, file, "--check")["trials"]
    assert [trial["settings"] for trial in trials] == [
        {**variant, "optimizer.lr": lr, "debug.seed": 5}
        for variant in ({"model.dim": 16}, variants[1])
        for lr in (1e-3, 1e-2)
    ]
    assert trials[0]["parameters"] < trials[2]["parameters"] and trials[0]["tokens"] == 6 * 2 * 8
    assert len(folders(capsys, file, '--sweep.grid={"optimizer.lr" = [1, 2, 3]}')) == 6


@pytest.mark.parametrize(
    ("grid", "variants", "words", "message"),
    [
        ({"optimizer.lrr": [1]}, None, [], "unknown key 'optimizer.lrr'. Did you mean optimizer.lr?"),
        ({"model.dimm": [8]}, None, [], "unknown key 'model.dimm'"),
        (None, [{"optimiser": {"lr": 1}}], [], "sweep.variants[0]: unknown section [optimiser]"),
        ({"optimizer.lr": 0.1}, None, [], "should be a list of at least one value"),
        ({"optimizer.lr": []}, None, [], "should be a list of at least one value"),
        ({"optimizer.lr": [0.1, -1]}, None, [], "optimizer.lr = -1 should be"),
        ({"optimizer.groups.0.lr_scale": [1]}, None, [], "lies inside a list"),
        ({"model.n_heads": [12, 5]}, None, [], "Trial 1 (model.n_heads = 5) cannot run"),
        (None, [{}, {"optimizer.groups": [{"match": "nothing"}]}], [], "Trial 1 (optimizer.groups"),
        ({"model.tokenizer_path": ["absent"]}, None, [], "Trial 0 (model.tokenizer_path = 'absent') cannot run"),
        (None, [{}, {"training.dataset": "", "training.dataset_path": "absent"}], [], "Trial 1 (training.dataset"),
        ({"checkpoint.initial_load_path": ["./absent"]}, None, [], "Trial 0 (checkpoint.initial_load_path"),
        ({"optimizer.lr": [0.001, "1e-3"]}, None, [], "is the same job as trial 0"),
        (
            {key: [*range(1, 101)] for key in ("model.dim", "debug.seed", "training.steps")},
            None,
            [],
            "1,000,000 trials",
        ),
        (RATES, [{"optimizer.lr": 1}], [], "both sweep.grid and sweep.variants set optimizer.lr"),
        ({"job.dump_folder": ["a", "b"]}, None, [], "cannot be swept"),
        ({"training.total_tokens": [99]}, None, ["--training.steps=2"], "would replace training.total_tokens"),
        (RATES, None, ["--training.stop_at_step=2"], "would leave the trial with no result"),
        (RATES, None, ["--fault_tolerance.enable"], "needs the launcher"),
        (RATES, None, ["--trial=2"], "trials are 0 to 1"),
        (None, None, [], "has nothing to sweep"),
    ],
)
def test_a_wrong_sweep_is_refused_before_it_writes(tmp_path, capsys, grid, variants, words, message):
    assert message in refusal(capsys, write_sweep(tmp_path, grid, variants), *words)
    assert not (tmp_path / "out").exists()


def test_data_that_a_trial_could_not_use_is_refused(tmp_path, capsys):
    text = on_text(tmp_path)
    message = refusal(capsys, write_sweep(tmp_path, {"training.seq_len": [8, 8192]}, **text))
    assert "Trial 1" in message and "one sample needs 8,193" in message
    (tmp_path / "copy.txt").write_text(TEXT)
    copy = {"validation__dataset": None, "validation__dataset_path": str(tmp_path / "copy.txt")}
    assert "is a copy of data" in refusal(capsys, write_sweep(tmp_path, RATES, **text, **copy))


def test_batches_that_would_be_scored_on_different_data_are_refused(tmp_path, capsys):
    assert "validation.steps = 2" in refusal(capsys, write_sweep(tmp_path, {"training.global_batch_size": [2, 4]}))
    variants = [{"training.global_batch_size": size, "validation.steps": 8 // size} for size in (2, 4)]
    assert len(folders(capsys, write_sweep(tmp_path, variants=variants))) == 2


def test_only_the_sweep_command_runs_the_file_but_a_job_may_extend_it(tmp_path, capsys, monkeypatch):
    started = []
    monkeypatch.setattr("torchtitan.commands.train.run_rank", lambda flags, checked: started.append(flags))
    monkeypatch.setattr("torchtitan.commands.train.ignore_stdout_errors", lambda: None)
    file = write_sweep(tmp_path, RATES)
    assert run(["train", file]) == 2 and "`torchtitan sweep`" in capsys.readouterr().err
    assert run(["config", "check", file]) == 0 and "[sweep] of 2 trials" in capsys.readouterr().out
    (tmp_path / "job.toml").write_text('extends = "sweep.toml"')
    assert run(["train", f"--job.config_file={tmp_path / 'job.toml'}"]) == 0 and len(started) == 1
    with pytest.raises(InputError, match="`torchtitan sweep`"):
        make_config(file=tmp_path / "sweep.toml")
    assert run(["config", "check", write_sweep(tmp_path, {"optimizer.lrr": [1]})]) == 2


def test_folder_names_are_safe_and_distinct_on_any_disk(tmp_path, capsys):
    values = ["../../up", "/root", "a", "A", "é", "e\u0301", "x" * 999, "x" * 998, "", "..", "a\nb\0", "CON", "<b>"]
    names = [
        folder.removeprefix(f"{tmp_path}/out/trials/")
        for folder in folders(capsys, write_sweep(tmp_path, {"job.description": values}))
    ]
    assert len(set(names)) == len(values)
    assert all(re.fullmatch(r"[a-z][a-z0-9_.+-]{0,80}_[0-9a-f]{16}", name) for name in names)


def test_a_folder_follows_all_that_decides_the_result_and_nothing_else(tmp_path, capsys):
    text, plugin = on_text(tmp_path), tmp_path / "plugin.py"
    plugin.write_text("")

    def now(*words, **changes):
        return folders(capsys, write_sweep(tmp_path, RATES, job__plugins=[str(plugin)], **text, **changes), *words)

    first = now()
    assert now(metrics__log_freq=3, job__description="other", optimizer__beta1=0.9, debug__seed=0) == first
    others = [now(optimizer__beta1=0.8), now("--training.steps=7"), now(training__global_batch_size=None)]
    assert others.pop() == first
    others.append(now("--ranks=2", training__global_batch_size=None))
    (tmp_path / "text.txt").write_text(TEXT.replace("Line 150", "Line 151"))
    others.append(now())
    (tmp_path / "text.txt").write_text(TEXT)
    assert now() == first
    plugin.write_text("# changed")
    others.append(now())
    assert len({folder for each in (first, *others) for folder in each}) == 2 * (1 + len(others))


def test_data_that_changes_while_the_sweep_runs_is_noticed(tmp_path):
    sweep = Sweep([write_sweep(tmp_path, RATES, **on_text(tmp_path))], 1, assumed_device)
    first, second = sweep.plan_all()
    (tmp_path / "text.txt").write_text(TEXT)
    sweep.check_unchanged(first)
    (tmp_path / "text.txt").write_text(TEXT + "More.")
    with pytest.raises(InputError, match="has changed since the sweep began"):
        sweep.check_unchanged(second)


def test_a_task_of_an_array_checks_only_its_own_trial_once_all_have_passed(tmp_path, capsys, monkeypatch):
    planned, plan = [], Sweep.plan
    monkeypatch.setattr(Sweep, "plan", lambda self, index: planned.append(index) or plan(self, index))
    file = write_sweep(tmp_path, {"debug.seed": [0, 1, 2]})
    assert len(folders(capsys, file, "--trial=1")) == 1 and planned == [0, 1, 2]
    assert folders(capsys, file, "--trial=2") and planned[3:] == [2]
    assert "Trial 3" in refusal(capsys, write_sweep(tmp_path, {"model.n_heads": [12, 6, 18, 5]}), "--trial=0")


def test_trials_share_no_checkpoints_and_save_none_unless_asked(tmp_path):
    def settings(**changes):
        trials = Sweep([write_sweep(tmp_path, RATES, **changes)], 1, assumed_device).plan_all()
        return [trial.config.checkpoint for trial in trials]

    assert not any(each.saves for each in settings())
    assert all(each.saves for each in settings(checkpoint__last_save_model_only=True))
    for shared in (str(tmp_path / "saves"), "../saves", "memory://saves"):
        first, second = settings(checkpoint__enable=True, checkpoint__folder=shared)
        assert first.folder != second.folder and "saves/lr-0.001_" in first.folder


@pytest.mark.parametrize("name", ["best.toml", "sweep.json"])
def test_a_file_of_the_users_is_not_replaced(tmp_path, capsys, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    assert "o sweep wrote" in refusal(capsys, write_sweep(tmp_path, RATES))
    assert (tmp_path / "out" / name).read_text() == "{}"
