"""Whatever is launched and exported in one folder, every earlier run's weights and record stay whole."""

import hashlib
import json
import random

import pytest

from tests.checkpoint.foreign_models import command
from tests.observe.records import SAVES, contents, launch
from torchtitan.errors import InputError
from torchtitan.observe.record import records_in

MODEL = {"model__dim": 48, "model__head_dim": None, "metrics__enable_tensorboard": True}


class Folder:
    """Does what a user might, and remembers what must never be lost."""

    def __init__(self, dump, chance):
        self.dump, self.chance, self.launches = dump, chance, 0
        self.saved_files = set()  # the digests of the files of every checkpoint, and of TensorBoard's
        self.curves = []  # the rows and the log of each launch that trained
        self.resumable = {}  # by step, the rows that lead to each checkpoint that a job would find
        self.exported = None  # the id of the run whose export is there

    def _train(self, start, **job):
        """Each launch has a learning rate of its own, by which its rows are known."""
        self.launches += 1
        lr, steps = self.launches / 1000, start + self.chance.randint(1, 3)
        rows = launch(self.dump, **MODEL, **job, lr=lr, steps=steps, lr_scheduler__warmup_steps=0)
        own = [row for row in rows if row["step"] > start]
        assert [(row["step"], _peak_lr(row)) for row in own] == [(step, lr) for step in range(start + 1, steps + 1)]
        self.curves.append((rows, (self.dump / "log.txt").read_text()))
        return rows

    def new_run(self):
        self._train(0, seed=None)

    def resume(self, rewind=False):
        start = self.chance.choice([*self.resumable]) if rewind and self.resumable else max(self.resumable, default=0)
        rows = self._train(start, **SAVES, checkpoint__load_step=start if rewind and start else None)
        assert rows[:start] == self.resumable.get(start, [])
        self.resumable = {step: earlier for step, earlier in self.resumable.items() if step <= start}
        self.resumable |= {
            step: rows[:step] for step in range(start + 1, len(rows) + 1) if step % 2 == 0 or step == len(rows)
        }

    def rewind(self):
        self.resume(rewind=True)

    def load_only(self):
        self._train(max(self.resumable, default=0), **SAVES, checkpoint__load_only=True)

    def train_nothing(self):
        before = contents(self.dump)
        if self.resumable:
            assert launch(self.dump, **MODEL, **SAVES, lr=0.5, steps=max(self.resumable)) == []
        with pytest.raises(InputError):
            launch(self.dump, **MODEL, **SAVES, steps=99, metrics__save_tb_folder="/dev/null/folder")
        assert contents(self.dump) == before

    def export(self):
        source, target = self.chance.choice(self._checkpoints()), self.dump / "export"
        run_id = json.loads((source / "state.json").read_text())["progress"]["row"]["run_id"]
        before = contents(self.dump)
        if self.exported in (None, run_id):
            assert command("checkpoint", "export", source, target) == 0
            self.exported = run_id
        else:
            assert command("checkpoint", "export", source, target) == 2 and contents(self.dump) == before

    def _checkpoints(self):
        return sorted(manifest.parent for manifest in self.dump.rglob("manifest.json"))

    def check(self):
        files = [file for folder in self._checkpoints() for file in folder.iterdir()]
        files += self.dump.glob("tb/*/events.*")
        digests = {hashlib.sha256(file.read_bytes()).digest() for file in files}
        assert self.saved_files <= digests
        self.saved_files = digests
        for rows, log in self.curves:
            holders = [record for record in records_in(self.dump) if record.curve()[: len(rows)] == rows]
            assert any(record.path("log.txt").read_text().startswith(log) for record in holders)
        for record in records_in(self.dump):
            assert all(_lr_at(record, row["step"]) == _peak_lr(row) for row in record.curve())


def _peak_lr(row):
    """The schedule falls to 0 in a line, over 20 steps."""
    return round(row["lr"] / (1 - (row["step"] - 1) / 20), 6)


def _lr_at(record, step):
    """The learning rate that the record says the step was configured with."""
    later = [launch.previous_settings for launch in record.info.launches if launch.first_step > step]
    return next(each["optimizer.lr"] for each in [*later, record.settings] if "optimizer.lr" in each)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_every_earlier_run_stays_whole(tmp_path, seed):
    chance = random.Random(seed)
    folder = Folder(tmp_path, chance)
    actions = 2 * [folder.new_run, folder.resume, folder.rewind, folder.load_only, folder.train_nothing, folder.export]
    chance.shuffle(actions)
    for action in [chance.choice([folder.new_run, folder.resume]), *actions]:
        action()
        folder.check()
