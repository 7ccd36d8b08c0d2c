"""When the length changes, by a phase or on a resume, nothing comes again before everything has come."""

import json
import random
import re
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from tests.chats import conversations, save_chats
from tests.data.corpora import Reader, on_text, sources, tokenizer
from tests.helpers import flags, tiny
from tests.jobs import SAVING, finish
from torchtitan.commands.main import run
from torchtitan.data.chat import packing
from torchtitan.data.indexed.shuffle import sequences_for
from torchtitan.data.loader import load_mixture, restore_mixture
from torchtitan.data.migrate_skips import LegacySchedule
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.schedule import timeline_of
from torchtitan.runtime.world import single_process_world

SIZE = 2003


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Each token's id is its place in the corpus."""
    np.save(path := tmp_path_factory.mktemp("counting") / "tokens.npy", np.arange(SIZE))
    return {"data": path, "batch": 2, "local": 1, "steps": 10_000}


def phases(lengths):
    """From the first step of each later length."""
    return sources(*({"start_step": step, "seq_len": length} for step, length in lengths.items()))


def read(reader, steps):
    return [row for _ in range(steps) for row in reader.windows().tokens.tolist()]


def resumed(state, **settings):
    reader = Reader(**settings)
    reader.mixture.restore(state)
    return reader


def epochs_of(rows):
    """An epoch ends where the next sample does not fit in what it has left."""
    epochs = [[]]
    for row in rows:
        if len(epochs[-1]) + len(row) > SIZE:
            epochs.append([])
        epochs[-1] += row
    return epochs


def assert_once_an_epoch(rows):
    epochs = epochs_of(rows)
    assert len(epochs) > 1 and all(len(set(epoch)) == len(epoch) for epoch in epochs)


def is_unbroken(row):
    return row == list(range(row[0], row[0] + len(row)))


def order_of_one_length(samples, window, seed=7):
    return [list(range(at * window, (at + 1) * window)) for at in sequences_for(samples, SIZE // window, seed).tolist()]


RECIPES = [(9, {50: 39}), (8, {50: 32}), (32, {15: 8}), (8, {20: 16, 35: 5, 60: 30, 100: 8}), (20, {120: 50})]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("first", "later"), RECIPES)
def test_a_recipes_lengths_share_an_epoch_in_unbroken_windows(counting, first, later, shuffle):
    reader, rows = Reader(**counting, seq_len=first, phases=phases(later), data__shuffle=shuffle), []
    for _ in range(200):
        rows += read(reader, 1)
        *done, present = epochs_of(rows)
        assert reader.metrics().epochs == pytest.approx(
            len(done) + len(present) / (SIZE - reader.metrics().lost_tokens)
        )
    assert_once_an_epoch(rows)
    assert all(map(is_unbroken, rows))
    assert all(is_unbroken(epoch) != shuffle for epoch in epochs_of(rows)[:-1])


def test_each_length_draws_on_all_of_the_corpus_and_the_seed_decides_where(counting):
    def early(seed):
        return np.array(read(Reader(**counting, seq_len=8, phases=phases({5: 32}), seed=seed), 4))

    assert np.ptp(np.histogram(early(1), 4, (0, SIZE))[0]) <= 18
    assert len(np.unique([early(seed) for seed in range(4)])) > 2 * early(0).size


def test_a_source_that_is_read_at_one_length_keeps_the_order_of_that_length(counting):
    assert read(Reader(**counting, seq_len=20), 120) == order_of_one_length(range(240), 21)
    mixed = sources({"path": counting["data"], "name": "a"}, {"dataset": "synthetic", "name": "b", "weight": 0})
    idle = (
        "[{start_step = 9, seq_len = 7, weights = {a = 0, b = 1}},"
        "{start_step = 12, seq_len = 20, weights = {a = 1, b = 0}}]"
    )
    rows = read(Reader(**counting | {"data": None}, data__sources=mixed, seq_len=20, phases=idle), 63)
    assert [row for row in rows if len(row) == 21] == order_of_one_length(range(120), 21)


def random_recipe(chance, done=0):
    steps = sorted(chance.sample(range(done + 2, done + 70), chance.randint(0, 3)))
    lengths = [chance.choice([4, 9, 16, 19, 33, 100]) for _ in range(4)]
    return {"seq_len": lengths[3], "phases": phases(dict(zip(steps, lengths, strict=False)))}


@pytest.mark.slow(except_first=4)
@pytest.mark.parametrize("seed", range(12))
def test_resumes_that_change_the_recipe_repeat_nothing_and_those_that_do_not_change_nothing(counting, seed):
    chance, rows, state = random.Random(seed), [], None
    settings = counting | {"data__shuffle": seed % 4 > 0, "data__skip_steps": "3,20-22,41,70" if seed % 2 else ""}
    while len(epochs_of(rows)) < 3:
        recipe = settings | random_recipe(chance, state["step"] if state else 0) | {"batch": chance.randint(1, 4)}
        reader, again = resumed(state, **recipe), resumed(state, **recipe)
        for _ in range(chance.randint(1, 30)):
            rows += (step := read(reader, 1))
            state = reader.state()
            assert read(again, 1) == step and again.state() == state
            assert (again.metrics().epochs, again.metrics().lost_tokens) == (
                reader.metrics().epochs,
                reader.metrics().lost_tokens,
            )
            again.mixture.restore(state)
            if reader.metrics().epochs <= 1:
                assert len({token for row in rows for token in row}) == sum(map(len, rows))
    if not settings["data__skip_steps"]:
        assert_once_an_epoch(rows)


def test_the_parts_of_a_sample_that_no_recipe_foresaw_are_separate_documents(counting):
    first = Reader(**counting, seq_len=9)
    read(first, 5)
    windows = resumed(first.state(), **counting, seq_len=29, data__document_masking=True).windows()
    assert windows.opens[:, [10, 20]].all() and all(is_unbroken(row[10:20]) for row in windows.tokens.tolist())


def test_a_source_that_returns_at_another_length_goes_on_with_its_epoch(counting):
    both = sources({"path": counting["data"], "name": "a"}, {"dataset": "synthetic", "name": "b", "weight": 0})
    settings = counting | {"data": None, "data__sources": both}
    first = Reader(**settings, seq_len=8, phases=phases({20: 12}))
    rows = read(first, 30)
    without = resumed(first.state(), **settings | {"data__sources": sources({"dataset": "synthetic"})}, seq_len=5)
    read(without, 2)
    assert_once_an_epoch(rows + read(resumed(without.state(), **settings, seq_len=30), 60))


@pytest.mark.parametrize(("first", "later"), [(8, 32), (32, 8)])
def test_skipped_steps_are_those_of_a_run_that_skips_nothing(counting, first, later):
    recipe = counting | {"seq_len": first, "phases": phases({10: later})}
    plain, skipping = read(Reader(**recipe), 30), Reader(**recipe, data__skip_steps="2,10,20")
    rows = read(skipping, 18)
    tokens = [token for row in rows for token in row]
    skipped = {token for step in (2, 10, 20) for row in plain[2 * step - 2 : 2 * step] for token in row}
    assert len(set(tokens)) == len(tokens) and not skipped & set(tokens)
    assert rows[:16] == plain[:2] + plain[4:18] and all(row in plain for row in rows[18:])
    passed = {token for row in plain[: plain.index(rows[-1])] for token in row} - set(tokens) - skipped
    tail = SIZE - len(epochs_of(read(Reader(**recipe), 150))[0])
    assert skipping.metrics().lost_tokens == tail + len(passed)


def of_version_3(reader, step, window, taken):
    state = reader.state() | {"format_version": 3, "step": step, "window": window}
    state.pop("unskipped", None)
    state["sources"][0] |= {"taken": taken, "drawn": 2 * step}
    return state


def test_an_earlier_position_keeps_its_order_up_to_a_phase_and_repeats_nothing_in_it(counting):
    recipe = counting | {"seq_len": 8, "phases": phases({50: 32})}
    rows = read(resumed(of_version_3(Reader(**recipe), 20, 9, 40), **recipe), 80)
    assert rows[:58] == order_of_one_length(range(40, 98), 9)
    assert_once_an_epoch(order_of_one_length(range(40), 9) + rows)


def test_an_earlier_position_past_a_phase_keeps_its_order(counting):
    recipe = counting | {"seq_len": 8, "phases": phases({50: 32})}
    rows = read(resumed(of_version_3(Reader(**recipe), 55, 33, 39), **recipe), 40)
    assert rows == order_of_one_length(range(39, 119), 33)


def test_an_earlier_run_that_skips_steps_repeats_nothing_at_a_new_length(counting):
    recipe = counting | {"seq_len": 8, "phases": phases({50: 32}), "data__skip_steps": "30"}
    reader = resumed(of_version_3(Reader(**recipe), 20, 9, 40), **recipe)
    rows = read(reader, 29)
    assert rows == [row for at, row in enumerate(order_of_one_length(range(40, 100), 9)) if at // 2 != 9][:58]
    reader = resumed(reader.state(), **recipe)
    while reader.metrics().epochs < 0.95:
        rows += read(reader, 1)
    tokens = [token for row in order_of_one_length(range(40), 9) + rows for token in row]
    assert len(set(tokens)) == len(tokens) > 0.9 * SIZE


def test_a_skip_that_an_earlier_run_has_past_a_change_of_length_leaves_out_the_tokens_that_it_meant(counting, log):
    recipe = counting | {"seq_len": 8, "phases": phases({50: 32}), "data__skip_steps": "30,51-53"}
    reader = Reader(**recipe)
    restore_mixture(reader.mixture, single_process_world(), of_version_3(reader, 20, 9, 40), None, None)
    whole, rows = resumed(reader.state(), **recipe), []
    while (step := read(reader, 1)) and reader.metrics().epochs <= 1:
        rows, reader = rows + step, resumed(reader.state(), **recipe)
    assert rows == read(whole, len(rows) // 2) and log.text.count("leaves out the 198 tokens that those steps had") == 1
    meant = {*np.ravel(order_of_one_length(range(58, 60), 9)), *np.ravel(order_of_one_length(range(29, 35), 33))}
    tokens = [token for row in rows for token in row]
    assert not meant & {*tokens} and len({*tokens}) == len(tokens) > 900
    later = {token for row in read(reader, 30) + step for token in row}
    assert len(meant & later) > 150 and "omitted" not in reader.state()["sources"][0]


def test_the_past_steps_of_an_earlier_run_are_shown_in_the_order_that_it_had(counting):
    recipe = counting | {"seq_len": 8, "phases": phases({50: 32}), "data__skip_steps": "51"}
    reader = Reader(**recipe)
    reader.mixture.schedule = LegacySchedule.replacing(reader.mixture.schedule, reader.mixture.sources)
    reader.mixture.restore(of_version_3(Reader(**recipe), 20, 9, 40))
    assert read(reader, 31)[-4:] == order_of_one_length(range(27, 29), 33) + order_of_one_length(range(31, 33), 33)


def test_a_huge_corpus_needs_no_memory_that_grows_with_it(tmp_path):
    def peak(tokens):
        np.lib.format.open_memmap(path := tmp_path / f"{tokens}.npy", "w+", np.uint16, (tokens,))
        recipe = {"data": path, "steps": 10**9, "seq_len": 2048, "phases": phases({tokens // 10**5: 8192})}
        first = Reader(**recipe)
        tracemalloc.start()
        first.mixture.skip_to(tokens // 80_000)
        assert resumed(first.state(), **recipe | {"phases": None, "seq_len": 3000}).steps(1).shape == (1, 12, 3001)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small = peak(10**8)
    assert peak(10**11) < small + 200_000


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path = save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", conversations(90))
    settings = {"data__chat_template": "chatml", "data__max_lost_fraction": 1, "data__shuffle_buffer": 25}
    return {"data": path, "batch": 1, "local": 1, "steps": 1000, **settings}


def chat_step(reader):
    """Returns the numbers of a step's conversations, and how many of its tokens count."""
    windows = reader.windows()
    return re.findall(r"chat(\d+):", tokenizer().decode(windows.tokens[0].tolist())), int((~windows.masked).sum())


@pytest.mark.slow(except_first=4)
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("by_phase", [True, False])
@pytest.mark.parametrize("lengths", [(300, 700), (700, 300), (60, 400, 90, 330)], ids=str)
def test_each_answer_is_trained_on_or_lost_once_an_epoch(chats, monkeypatch, lengths, by_phase, streaming):
    monkeypatch.setattr(packing, "GROUP", 4)
    corpus = Reader(**chats, seq_len=700).mixture.sources[0].corpus
    given = int((~corpus.masks(0, corpus.size)).sum())
    later = {6 * at + 1: length for at, length in enumerate(lengths)}
    settings = chats | {"data__streaming": streaming, "seq_len": lengths[0]}
    settings |= {"phases": phases(later)} if by_phase else {}
    reader, seen, counted, epochs = Reader(**settings), [], 0, [0.0]
    while epochs[-1] < 1:
        if (step := len(epochs)) in later or step % 5 == 0:
            settings |= {"seq_len": later[step]} if step in later and not by_phase else {}
            reader = resumed(reader.state(), **settings)
        numbers, tokens = chat_step(reader)
        seen, counted = seen + numbers, counted + tokens
        epochs.append(reader.metrics().epochs)
    assert epochs[-1] == 1 and epochs == sorted(epochs) and len(epochs) > max(later)
    assert len(set(seen)) == len(seen) and counted + reader.metrics().lost_tokens == given
    assert len(seen) == 90 or min(lengths) < 300


def test_a_step_after_a_change_of_length_packs_only_the_conversations_near_its_own(chats, monkeypatch):
    monkeypatch.setattr(packing, "GROUP", 2)
    monkeypatch.setattr(packing, "_KEPT_GROUPS", 0)
    count = Reader(**chats, seq_len=200).mixture.sources[0].packing.count
    reader = Reader(**chats, seq_len=200, phases=phases({1: 200, count - 2: 400}))
    reader.mixture.prepare()
    reader.mixture.skip_to(count - 3)
    read, masks = [], (corpus := reader.mixture.sources[0].corpus).masks
    monkeypatch.setattr(corpus, "masks", lambda start, stop: read.append(stop - start) or masks(start, stop))
    assert chat_step(reader)[0] and 0 < sum(read) < 2 * 2 * 401 < corpus.size / 4


def test_conversations_of_an_earlier_position_are_not_repeated_at_a_new_length(chats):
    first = Reader(**chats, seq_len=300)
    seen = [number for _ in range(15) for number in chat_step(first)[0]]
    state = first.state() | {"format_version": 3}
    del state["sources"][0]["epoch"]
    assert chat_step(resumed(state, **chats, seq_len=300)) == chat_step(first)
    reader = resumed(state, **chats, seq_len=500)
    while reader.metrics().epochs < 1:
        seen += chat_step(reader)[0]
    assert sorted(map(int, seen)) == list(range(90))


def test_a_run_that_cut_conversations_anywhere_keeps_whole_turns_from_its_next_epoch(chats):
    job = chats | {"seq_len": 90, "data__shuffle": False}
    new = Reader(**job)
    state, (source,) = new.state() | {"format_version": 2, "step": 1}, new.mixture.sources
    state["sources"][0] |= {"taken": 1, "drawn": 1}
    del state["sources"][0]["whole_turns"]
    old, reader = packing.Packing(source.corpus, 91, whole_turns=False), resumed(state, **job)
    assert old.tally.lost and read(reader, 5) == old.read(range(1, 6)).tokens.tolist()
    reader = resumed(reader.state(), **job)
    assert read(reader, old.count - 6) == old.read(range(6, old.count)).tokens.tolist()
    expected = read(new, 20)
    assert expected != old.read(range(20)).tokens.tolist() and read(reader, 10) == expected[:10]
    assert read(resumed(reader.state(), **job), 10) == expected[10:]


def cut_anywhere(job):
    """Returns a position of version 2 after one sample."""
    state = Reader(**job).state() | {"format_version": 2, "step": 1}
    state.pop("unskipped", None)
    state["sources"][0] |= {"taken": 1, "drawn": 1}
    del state["sources"][0]["whole_turns"]
    return state


def test_an_answer_that_an_earlier_run_cut_is_lost_and_not_trained_on(chats):
    job = chats | {"seq_len": 90, "data__shuffle": False}
    reader = resumed(cut_anywhere(job), **job)
    corpus = reader.mixture.sources[0].corpus
    old = packing.Packing(corpus, 91, whole_turns=False)
    counted = int((~old.read([0]).masked).sum()) + sum(chat_step(reader)[1] for _ in range(old.count - 1))
    assert counted + reader.metrics().lost_tokens == int((~corpus.masks(0, corpus.size)).sum())


def repackings(world, chats):
    """Returns how often this rank reads the corpus for what a change of length leaves of an epoch, and its samples."""
    config = tiny(**on_text(**chats | {"batch": 2, "seq_len": 300, "phases": phases({3: 500})}))
    survey = packing.Remainder._build_index
    with mock.patch.object(packing.Remainder, "_build_index", autospec=True, side_effect=survey) as surveyed:
        mixture = load_mixture(config, tokenizer(), 2256, timeline_of(config, 2), world, None)
        mixture.skip_to(3)
        tokens = mixture.read(range(2)).batch.tokens.tolist()
    return surveyed.call_count, tokens


def test_one_rank_repacks_conversations_for_all(chats):
    (first, tokens), (second, same) = run_ranks(2, "cpu", repackings, chats)
    assert (first, second) == (1, 0) and tokens == same


def show(capsys, step, *words, **case):
    capsys.readouterr()
    status = run(["data", "show", "--step", str(step), "--json", *words, *flags(**SAVING | case)])
    return json.loads(capsys.readouterr().out) if status == 0 else status


def shown_rows(capsys, step, **case):
    return [sample["token_ids"] for sample in show(capsys, step, **case)["samples"]]


def test_data_show_follows_a_run_whose_length_changed(counting, tmp_path, capsys):
    job = counting | {"dataset": None, "model__vocab_size": 2256, "seq_len": 8, "layers": 1, "dump": tmp_path}
    finish(**job | {"steps": 2})
    grown = job | {"steps": 4, "phases": phases({4: 20})}
    finish(**grown)
    rows = read(first := Reader(**counting, seq_len=8), 2)
    rows += read(resumed(first.state(), **counting, seq_len=8, phases=grown["phases"]), 3)
    assert [row for step in range(1, 6) for row in shown_rows(capsys, step, **grown)] == rows
    (tmp_path / "checkpoint" / "step-2").rename(tmp_path / "gone")
    assert show(capsys, 1, **grown) == 2  # a run that had the phase from its start would have had other samples


def test_a_documents_parts_are_found_at_every_length(tmp_path, capsys):
    (folder := tmp_path / "tokens").mkdir()
    for at, part in enumerate(np.split(np.arange(2000), [700, 900])):
        np.save(folder / f"{at}.npy", part)
    recipe = {"data": folder, "batch": 2, "local": 1, "seq_len": 8, "phases": phases({40: 32})}
    reader = Reader(**recipe)
    steps = [read(reader, 1) for _ in range(58)]
    holding = [step for step, rows in enumerate(steps, 1) if any(700 <= token < 900 for row in rows for token in row)]
    step = next(step for step in holding if 700 <= steps[step - 1][0][0] < 890)
    found = show(capsys, step, "--sample=1", **recipe, dataset=None, model__vocab_size=2256, dump=tmp_path)
    assert [each["skip_steps"] for each in found["spread"]] == [holding] and holding[0] < 40 < holding[-1]
