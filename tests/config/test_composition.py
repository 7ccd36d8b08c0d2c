import json

import jsonschema
import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from torchtitan.commands.main import run
from torchtitan.config.files import device_matches
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config, named_device
from torchtitan.config.public import to_annotated_toml, to_toml
from torchtitan.config.reference import json_schema
from torchtitan.errors import InputError

RULES = """
[training]
steps = 1
seq_len = 64

[[rules]]
when = { min_ranks = 4 }
set = { training.steps = 2, "parallelism.tensor_parallel_degree" = 2 }

[[rules]]
when = { device = "H100|H200", min_ranks = 2, max_ranks = 8 }
[rules.set.training]
steps = 3
batch_size = 5
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="job.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return [f"--job.config_file={tmp_path / name}"]

    return write


def test_a_file_overrides_what_it_extends_in_order_and_relative_to_itself(write):
    write("[training]\nsteps = 1\nseq_len = 10\nbatch_size = 3\nmax_norm = 4", "bases/root.toml")
    write('extends = "root.toml"\ntraining.steps = 2\ntraining.seq_len = 20', "bases/first.toml")
    write("training.seq_len = 30", "second.toml")
    flags = write('extends = ["bases/first.toml", "second.toml"]\ntraining.local_batch_size = 7')
    training = load_config(flags).training
    assert (training.steps, training.seq_len, training.local_batch_size, training.max_norm) == (2, 30, 7, 4)


@pytest.mark.parametrize(
    ("ranks", "device", "steps"),
    [(1, "H100", 1), (2, "cpu", 1), (2, "NVIDIA H100 80GB HBM3", 3), (4, "A100", 2), (8, "h200", 3), (9, "H100", 2)],
)
def test_rules_apply_in_order_where_they_match(write, ranks, device, steps):
    config = load_config(write(RULES), ranks, named_device(device))
    assert config.training.steps == steps
    assert config.training.local_batch_size == (5 if steps == 3 else 8)
    assert config.parallelism.tensor_parallel_degree == (2 if ranks >= 4 else 1)


def test_flags_and_an_extending_file_win_over_rules(write):
    assert load_config([*write(RULES, "base.toml"), "--training.steps=9"], 4).training.steps == 9
    config = load_config(write('extends = "base.toml"\ntraining.steps = 8'), 4)
    assert (config.training.steps, config.parallelism.tensor_parallel_degree) == (8, 2)


def test_the_device_is_looked_at_only_for_a_rule_that_needs_it(write):
    asked = []
    for ranks in (1, 2):
        load_config([*write(RULES), "--job.device=cuda"], ranks, lambda key: asked.append(key) or "cuda")
    assert asked == ["cuda"]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("a100", True), ("A10", False), ("A10*", True), ("*A100*", True), ("cuda", True), ("cpu", False), ("*", True)],
)
def test_device_patterns_match_whole_words(pattern, matches):
    assert device_matches(pattern, "cuda NVIDIA A100-SXM4-80GB") == matches


def test_a_cycle_shows_its_chain(write):
    write('extends = "b.toml"', "a.toml")
    write('extends = "./a.toml"', "b.toml")
    with pytest.raises(InputError, match=r"job\.toml -> .*a\.toml -> .*b\.toml -> .*a\.toml"):
        load_config(write('extends = "a.toml"'))


def test_a_file_may_be_reached_twice_but_not_without_limit(write):
    write("training.steps = 5", "0.toml")
    for level in range(1, 40):
        flags = write(f'extends = ["{level - 1}.toml", "{level - 1}.toml"]', f"{level}.toml")
        if level == 2:
            assert load_config(flags).training.steps == 5
    with pytest.raises(InputError, match="limit of 64 files"):
        load_config(flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "gone.toml"', r"job\.toml extends, .*gone\.toml"),
        ("extends = 3", "extends = 3 should be"),
        ('[job]\nextends = "a.toml"', "top of the file"),
        ("[rules]\nwhen = {}", r"\[\[rules\]\]"),
        ("[[rules]]\nset = {}", "rule 1 has"),
        ("[[rules]]\nwhen = {ranks = 2}\nset = {}", "unknown condition 'ranks'"),
        ("[[rules]]\nwhen = {min_ranks = 0}\nset = {}", "min_ranks = 0"),
        ("[[rules]]\nwhen = {min_ranks = 4, max_ranks = 2}\nset = {}", "from 4 to 2"),
        ('[[rules]]\nwhen = {device = ".*H100.*"}\nset = {}', "not a regular expression"),
        ('[[rules]]\nwhen = {}\nset = {job.device = "cpu"}', "job.device"),
        # These two rules do not apply here, and are checked all the same.
        ("[[rules]]\nwhen = {min_ranks = 64}\nset = {training.step = 2}", "rule 1: unknown key.*training.steps"),
        ("[[rules]]\nwhen = {min_ranks = 64}\nset = {training.steps = 0}", "rule 1: training.steps = 0"),
    ],
)
def test_wrong_composition_is_named(write, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(text))


def test_show_names_each_origin_and_is_the_same_job(write, capsys):
    write(RULES, "base.toml")
    flags = [*write('extends = "base.toml"\noptimizer.lr = 0.5'), "--debug.seed=1"]
    assert run(["config", "show", "--ranks=4", *flags]) == 0
    text = capsys.readouterr().out
    origins = {line.split()[0]: line.rpartition("# ")[2] for line in reversed(text.splitlines()) if " = " in line}
    assert origins["steps"].endswith("base.toml, rule 1") and origins["seq_len"].endswith("base.toml")
    assert origins["lr"].endswith("job.toml") and (origins["seed"], origins["beta1"]) == ("command line", "default")
    assert to_toml(load_config(write(text, "shown.toml"))) == to_toml(load_config(flags, 4))


def test_check_takes_the_ranks_and_device_for_the_rules(write, capsys):
    assert run(["config", "check", "--json", "--ranks=4", "--device=H100", *write(RULES)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layout"]["tp"], report["batch"]["pass_size"]) == (2, 5)


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_stays_text_in_what_show_prints(text):
    changes = {"job.description": text, "optimizer.groups": [{"match": text}]}
    config = replace(load_config([]), changes)
    assert tomli.loads(to_annotated_toml(config, dict.fromkeys(changes, text))) == tomli.loads(to_toml(config))


def test_editors_accept_composed_files():
    for text in (RULES, *(path.read_text() for path in ROOT.glob("train_configs/**/*.toml"))):
        jsonschema.validate(tomli.loads(text), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomli.loads(RULES.replace("steps = 3", "step = 3")), json_schema())
