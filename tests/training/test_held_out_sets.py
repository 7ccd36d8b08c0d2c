"""Several held-out sets in one validation, their bits per byte, and `validation.split` in a job."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import case_id, ranks_of, tiny
from tests.jobs import refusal
from tests.parity import each, plain
from torchtitan.config.keys import replace
from torchtitan.config.schema import ValidationSourceConfig
from torchtitan.data.documents.sample import sample_files
from torchtitan.data.opening import open_corpus
from torchtitan.data.spec import training_sources, validation_sources
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import check_recipe
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.job import build_job

TOKENIZER = load_tokenizer()
SETS = {
    "prose": [f"The {n}th line of some plain prose." for n in range(9)],
    "tiny": ["é"],
    "<b>漢字</b>": [f"漢字とかな {n} 🙂" for n in range(5)],
}
SEQ_LEN = 23


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def with_sets(config, sources):
    return replace(config, {"validation.sources": [ValidationSourceConfig(**source) for source in sources]})


def config_of(folder, **case):
    sources = [{"name": name, "path": write(folder / f"{n}.jsonl", SETS[name])} for n, name in enumerate(SETS)]
    held_out = {"validation__seq_len": SEQ_LEN, "validation__local_batch_size": 2}
    config = tiny(
        validation__enable=True, data__cache_dir=folder / "cache", **held_out | {"model__vocab_size": 2304} | case
    )
    return with_sets(config, sources)


def scored(world, config):
    return build_job(config, world).validation.run()


def by_hand(world, config):
    """For each set: its loss, its tokens, and the bits and bytes of those that are text."""
    model, sums = build_job(config, world).model.stages[0], {}
    for name, texts in SETS.items():
        ids = [token for text in texts for token in (TOKENIZER.bos_id, *TOKENIZER.encode(text), TOKENIZER.eos_id)]
        windows = [window for window in torch.tensor(ids).split(SEQ_LEN + 1) if len(window) > 1]
        labels = torch.cat([window[1:] for window in windows])
        logits = torch.cat([model(window[None, :-1])[0].detach() for window in windows])
        losses, is_text = F.cross_entropy(logits, labels, reduction="none"), labels < TOKENIZER.bos_id
        size = len(TOKENIZER._encoding.decode_bytes(labels[is_text].tolist()))
        sums[name] = [losses.sum().item(), len(labels), losses[is_text].sum().item() / math.log(2), size]
    return sums


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("cases", [[{"shard": 2}, {"cp": 2}, {"pp": 2}, {"tp": 2}], [{"pp": 2, "shard": 3}]], ids=len)
def test_each_set_has_its_own_loss_and_bits_per_byte(cases, tmp_path):
    sums = run_ranks(1, "cpu", by_hand, plain(config_of(tmp_path)))[0]
    sums["all"] = [sum(column) for column in zip(*sums.values(), strict=True)]
    for scores in run_ranks(ranks_of(cases[0]), "cpu", each, scored, [config_of(tmp_path, **case) for case in cases]):
        for case, whole in zip(cases, scores, strict=True):
            for name, (loss, tokens, bits, size) in sums.items():
                score = whole.sets.get(name, whole)
                expected = pytest.approx((loss / tokens, tokens, bits / size), abs=1e-5)
                assert (score.loss, score.tokens, score.bits_per_byte) == expected, case_id(case)


def both_sides(world, config):
    job = build_job(config, world)
    trained = [job.feed.next().local_batches for _ in range(30)]
    (held,) = job.validation.sets
    rows = [row for passes in trained for part in passes for row in part.tokens.tolist()]
    return " ".join(map(TOKENIZER.decode, rows)), TOKENIZER.decode(
        held.corpus.read([0], held.size, False).tokens[0].tolist()
    )


def test_held_out_documents_are_never_trained_on(tmp_path):
    path = write(tmp_path / "a.jsonl", [f"[{n}]" for n in range(200)])
    job = {"training__dataset": None, "training__dataset_path": path, "data__cache_dir": tmp_path / "cache", "shard": 2}
    job |= {"validation__enable": True, "validation__split": 0.25, "steps": 30, "model__vocab_size": 2304}
    by_rank = run_ranks(2, "cpu", each, both_sides, [tiny(**job, data__streaming=mode) for mode in (False, True)])
    for (first, held), (second, _) in zip(*by_rank, strict=True):
        trained, held = ({n for n in range(200) if f"[{n}]" in text} for text in (first + second, held))
        assert 30 < len(held) < 70
        assert not trained & held
        assert len(trained | held) > 180  # the ends of the windows cut a few


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"name": "a"}], r"validation.sources\[0\] names no data"),
        ([{"name": "a", "path": "x.txt"}, {"name": "a", "path": "y.txt"}], "Two held-out sets are called"),
        ([{"dataset": "nonsense"}], r"validation.sources\[0\].dataset"),
    ],
)
def test_bad_sets_are_refused(sources, message):
    with pytest.raises(InputError, match=message):
        check_recipe(with_sets(tiny(validation__enable=True), sources), 1)


def test_a_held_out_copy_of_a_source_is_refused(tmp_path):
    trained, copy = (write(tmp_path / name, SETS["prose"]) for name in ("a.jsonl", "b.jsonl"))
    job = {"dataset": None, "data": trained, "data__cache_dir": tmp_path / "cache", "model__vocab_size": 2304}
    error = refusal(tmp_path / "run", **job, validation__enable=True, validation__dataset_path=copy)
    assert "is a copy of data that the job trains on" in error


def test_the_default_held_out_set_has_other_documents_than_the_default_data(tmp_path):
    config = tiny(dataset="sample", validation__enable=True, data__cache_dir=tmp_path)
    specs = (*training_sources(config), *validation_sources(config).values())
    trained, held_out = (open_corpus(spec, config.data, TOKENIZER, 2304) for spec in specs)
    assert 10_000 < held_out.size < trained.size / 2
    assert not set(sample_files()) & set(sample_files(held_out=True))
