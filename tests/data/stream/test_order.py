"""A stream's order and its bounds, over shards in memory and with each rank on a thread."""

import collections
import itertools
import json
import random
import threading

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.runtime.threaded_ranks import on_threads
from torchtitan.config.schema import DataConfig, DataloaderConfig
from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.stream import blocks, readers, spill_buffer
from torchtitan.data.stream.assignment import AssignmentKey, assign_shards, shuffled
from torchtitan.data.stream.loader import Peers, StreamLoader, StreamRead, StreamSkip, alone
from torchtitan.data.stream.source import StreamSource
from torchtitan.data.tokens import encoding
from torchtitan.data.tokens.corpus import SampleBatch
from torchtitan.errors import RunError

BOS, EOS = 0, 1


class Numbers:
    """A tokenizer for texts that spell their ids."""

    document_ends, text_fingerprint = ([BOS], [EOS]), "numbers"

    def encode_batch(self, texts):
        return [[*map(int, text.split())] for text in texts]


@pytest.fixture(autouse=True, scope="module")
def numbers_lose_no_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "loses_text", lambda tokenizer: False)
        yield


class Corpus:
    """Each document repeats a number of its own. It counts what is read, and cannot seek."""

    def __init__(self, counts, seed=0, blank=0.0):
        chance, numbers = random.Random(seed), itertools.count(2)
        self.shards = [
            ["" if chance.random() < blank else f"{next(numbers):7} " * chance.randint(1, 6) for _ in range(count)]
            for count in counts
        ]
        self.shard_of = {int(text[:7]): index for index, shard in enumerate(self.shards) for text in shard if text}
        self.read, self.open, self.most_open = collections.Counter(), 0, 0
        sizes = [sum(map(len, shard)) for shard in self.shards]
        self.text = ShardedText(
            "", sizes, lambda shard, start: Opened(self, shard, start), [*map(str, range(len(sizes)))]
        )


class Opened:
    def __init__(self, corpus, shard, start):
        self.corpus, self.shard, self.records = corpus, shard, start.records

    def __iter__(self):
        corpus = self.corpus
        corpus.open += 1
        corpus.most_open = max(corpus.most_open, corpus.open)
        corpus.read[self.shard] += self.records
        try:
            for text in corpus.shards[self.shard][self.records :]:
                if isinstance(text, Exception):
                    raise text
                self.records += 1
                corpus.read[self.shard] += 1
                yield TextChunk(text, record=self.records)
        finally:
            corpus.open -= 1

    def tell(self):
        return FileCursor(self.records)


class Rank:
    def __init__(self, corpus, peers=None, saved=None, seed=1, traced=False, **data):
        self.stream = StreamSource("numbers", 0, corpus.text, None, Numbers(), DataConfig(**data))
        self.stream.start_from(json.loads(saved)["stream"] if saved else {}, seed)
        self.loader = StreamLoader({0: self.stream}, Numbers(), DataloaderConfig(), peers or alone(), traced)
        self.shares = len(peers.replicas) if peers else 1

    def step(self, rows, window, passed=0):
        """This rank's tokens."""
        windows = SampleBatch.blank(rows, window)
        self.last_step = self.loader.read(
            {0: [StreamSkip(passed, sample_len=1), StreamRead(np.arange(rows * self.shares))]},
            windows,
            True,
            [rows * share for share in range(self.shares)],
        )
        self.stream.position = self.last_step.positions[0]
        assert (windows.opens[:, 0] == (windows.tokens[:, 0] == BOS)).all()
        assert (windows.opens[:, 1:] == (windows.tokens[:, :-1] == EOS)).all()
        return windows.tokens.ravel().tolist()

    def state(self):
        return json.dumps(self.stream.state(position=None))


def run(corpus, ranks, copies, rows, window, steps, saved=None, **data):
    """The job's tokens and its last state. There are `copies` of each of `ranks` data-parallel ranks."""

    def work(exchange):
        replicas = [range(share, ranks * copies, ranks) for share in range(ranks)]
        rank = Rank(corpus, Peers(exchange, replicas), saved, **data)
        return [rank.step(rows, window) for _ in range(steps)], rank.state()

    results = on_threads(ranks * copies, work)
    assert results == [(results[rank % ranks][0], results[0][1]) for rank in range(ranks * copies)]
    return [token for step in range(steps) for own, _ in results[:ranks] for token in own[step]], results[0][1]


def plain_order(corpus, seed, count, buffer):
    """The definition, with the whole corpus at hand."""
    key, sizes = AssignmentKey(seed, count), corpus.text.sizes
    for epoch in itertools.count():
        timed = []
        for reader, (hand, weight) in enumerate(
            zip(*assign_shards(sizes, key, epoch, min(count, len(sizes))), strict=True)
        ):
            before = 0
            for shard in hand:
                for has_text, texts in itertools.groupby(corpus.shards[shard], bool):
                    for ids in [[BOS, *map(int, text.split()), EOS] for text in texts] if has_text else [[]]:
                        timed.append(((before + len(ids) / 2) / weight, reader, ids))
                        before += len(ids)
        timed.sort(key=lambda item: item[:2])
        for number, start in enumerate(range(0, len(timed), buffer)):
            part = timed[start : start + buffer]
            for index in shuffled(len(part), seed, "buffer", epoch, number):
                yield from part[index][2]


def documents_in(tokens):
    return [number for before, number in itertools.pairwise(tokens) if before == BOS]


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 60)
    monkeypatch.setattr(readers, "MOST_OPEN", 2)
    monkeypatch.setattr(spill_buffer, "IN_MEMORY", 300)


stretch = st.tuples(st.integers(1, 5), st.integers(1, 2), st.integers(1, 3), st.integers(2, 20), st.integers(1, 3))


@pytest.mark.usefixtures("small_bounds")
@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 4) | st.integers(0, 60), min_size=1, max_size=9),
    st.integers(0, 99),
    st.integers(1, 6),
    st.integers(1, 30),
    st.lists(stretch, min_size=1, max_size=4),
)
def test_any_files_ranks_batches_and_resumes_give_one_order_that_covers_each_epoch(counts, seed, count, buffer, job):
    corpus = Corpus([*counts, 12], seed, blank=0.2 * (seed % 2))
    assume(corpus.shard_of)
    data, tokens, saved = {"seed": seed, "stream_readers": count, "shuffle_buffer": buffer}, [], None
    for ranks, copies, rows, window, steps in job:
        more, saved = run(corpus, ranks, copies, rows, window, steps, saved, **data)
        tokens += more
    assert tokens == list(itertools.islice(plain_order(corpus, seed, count, buffer), len(tokens)))
    assert saved == run(corpus, 1, 1, 1, len(tokens), 1, **data)[1]

    found, size = documents_in(tokens), len(corpus.shard_of)
    for start in range(0, len(found), size):
        assert len(set(found[start : start + size])) == len(found[start : start + size])


def test_one_file_with_most_of_the_corpus_has_its_share_throughout():
    corpus = Corpus([10_500, *[100] * 15])
    found = documents_in(Rank(corpus).step(100, 700))[:12_000]
    assert sorted(found) == sorted(corpus.shard_of)
    for start in range(0, 12_000, 2000):
        assert 0.85 < np.mean([corpus.shard_of[number] == 0 for number in found[start : start + 2000]]) < 0.9


def test_every_ten_steps_draw_on_sixteen_topics():
    corpus = Corpus([60] * 100)
    rank = Rank(corpus, shuffle_buffer=100)
    steps = [{corpus.shard_of[number] for number in documents_in(rank.step(2, 32))} for _ in range(1100)]
    assert rank.stream.epochs > 2
    assert min(len(set().union(*steps[start : start + 10])) for start in range(1090)) >= 16


@pytest.mark.parametrize("rows", [30, 960, 1000])
def test_an_epoch_reads_each_record_once_at_any_batch(rows):
    corpus = Corpus(np.random.default_rng(0).lognormal(5, 1, 100).astype(int).tolist())
    rank, total = Rank(corpus), sum(len(text.split()) + 2 for shard in corpus.shards for text in shard)
    while total > 4 * rows * 8:  # until the readers would look into the next epoch
        total -= len(rank.step(rows, 8))
    assert 0.7 * len(corpus.shard_of) < corpus.read.total()
    assert all(corpus.read[index] <= len(shard) for index, shard in enumerate(corpus.shards))


@pytest.mark.usefixtures("small_bounds")
def test_shards_that_must_take_turns_are_not_read_again_for_each_block():
    corpus = Corpus([500] * 6)
    rank = Rank(corpus, shuffle_buffer=10)
    while rank.stream.position.before < 15_000:  # nine tenths of the epoch
        rank.step(4, 20)
    assert corpus.most_open == 2
    assert corpus.read.total() < 2.5 * len(corpus.shard_of)


def test_without_shuffling_the_files_come_in_order():
    corpus = Corpus([5, 0, 40, 7])
    assert documents_in(Rank(corpus, shuffle=False).step(9, 99))[:104] == [*range(2, 54)] * 2


@pytest.mark.parametrize(
    "change", [{"seed": 2}, {"shuffle": False}, {"shuffle_buffer": 3}, {"stream_readers": 2}, {"stream_readers": 9}]
)
@pytest.mark.usefixtures("small_bounds")
def test_a_resume_under_other_settings_finishes_the_epoch_and_then_takes_them_up(change):
    corpus, before = Corpus([30, 5, 50, 20, 9, 14]), {"stream_readers": 4, "shuffle_buffer": 16}
    tokens, saved = run(corpus, 1, 1, 2, 99, 1, **before)
    for _ in range(8):
        more, saved = run(corpus, 2, 1, 1, 99, 1, saved, **before | change)
        tokens += more
    found, size = documents_in(tokens), len(corpus.shard_of)
    assert sorted(found[:size]) == sorted(corpus.shard_of)
    assert found[size : 2 * size] == documents_in(Rank(corpus, **before | change).step(20, 99))[size : 2 * size]


def test_tokens_that_are_passed_over_are_just_those():
    corpus = Corpus([30, 5, 50])
    whole, rank = Rank(corpus).step(30, 50), Rank(corpus)
    assert rank.step(2, 50) + rank.step(2, 50, passed=1003) == whole[:100] + whole[1103:1203]


def test_each_sample_names_the_files_and_records_of_its_documents():
    corpus = Corpus([30, 5, 50], blank=0.2)
    rank = Rank(corpus, traced=True)
    for slot, sample in enumerate(np.reshape(rank.step(40, 13), (40, 13)).tolist()):
        named = [int(corpus.shards[int(file)][record - 1][:7]) for file, record in rank.last_step.origins[slot]]
        assert len(named) == 1 + sample[1:].count(BOS)
        assert [number for number in named if number in sample] == [n for n, _ in itertools.groupby(sample) if n > EOS]


@pytest.mark.usefixtures("small_bounds")
def test_a_bad_record_ends_the_same_step_on_every_layout():
    corpus = Corpus([90, 90, 90])
    corpus.shards[1][70] = RunError("a bad record")

    def steps_done(exchange):
        rank = Rank(corpus, Peers(exchange, [range(exchange.size)]), shuffle_buffer=4)
        for step in itertools.count():
            try:
                rank.step(2, 20)
            except RunError as error:
                return step, str(error)

    ((step, message),) = {*on_threads(1, steps_done), *on_threads(3, steps_done)}
    assert step > 20 and message == "a bad record"


class Books(Corpus):
    """Each number is in it once. A shard with a negative count is one document, in that many pieces."""

    def __init__(self, counts, seed=0, longest=6):
        super().__init__([], seed)
        chance, numbers, self.documents = random.Random(seed), itertools.count(2), []
        for count in counts:
            parts = [[*itertools.islice(numbers, chance.randint(1, longest))] for _ in range(abs(count))]
            self.shards.append(["".join(f"{number:7} " for number in part) for part in parts])
            self.shard_of |= {number: len(self.shards) - 1 for part in parts for number in part}
            self.documents += [[*itertools.chain(*parts)]] if count < 0 else parts

        def open_shard(shard, start):
            return (InPieces if counts[shard] < 0 else Opened)(self, shard, start)

        self.text = ShardedText("", [sum(map(len, shard)) for shard in self.shards], open_shard, [*map(str, counts)])
        self.size = len(self.shard_of) + 2 * len(self.documents)

    def check(self, samples):
        """Returns how often a sample goes on in the middle of a document, after the end of another."""
        firsts, lasts = ({document[end] for document in self.documents} for end in (0, -1))
        joins = 0
        for before, token in (pair for sample in samples for pair in itertools.pairwise(sample)):
            if before == BOS:
                assert token in firsts
            elif before == EOS:
                joins += token != BOS
            else:
                assert token == (EOS if before in lasts else before + 1)
        tokens = [*itertools.chain(*samples)]
        epoch = collections.Counter(token for document in self.documents for token in (BOS, *document, EOS))
        for start in range(0, len(tokens), self.size):
            own = tokens[start : start + self.size]
            assert collections.Counter(own) <= epoch
            places = {token: place for place, token in enumerate(own)}
            assert all(places[token - 1] < places[token] for token in places.keys() - {BOS, EOS, *firsts})
        return joins


class InPieces(Opened):
    def __iter__(self):
        count = len(self.corpus.shards[self.shard])
        return (TextChunk(piece.text, piece.record == 1, piece.record == count) for piece in super().__iter__())


def samples_in(tokens, window):
    return np.reshape(tokens, (-1, window)).tolist()


@pytest.mark.usefixtures("small_bounds")
@settings(max_examples=30, deadline=None)
@given(
    st.lists(st.integers(-3, 3) | st.integers(-25, 25), max_size=7),
    st.integers(0, 99),
    st.integers(1, 5),
    st.integers(1, 12),
    st.lists(stretch, min_size=2, max_size=5),
)
def test_long_documents_give_unbroken_samples_in_one_order_on_any_layout_and_resume(counts, seed, count, buffer, job):
    corpus, data = Books([*counts, -9], seed), {"seed": seed, "stream_readers": count, "shuffle_buffer": buffer}
    whole, samples, saved = Rank(corpus, **data), [], None
    for ranks, copies, rows, window, steps in job:
        more, saved = run(corpus, ranks, copies, rows, window, steps, saved, **data)
        assert more == [token for _ in range(ranks * rows * steps) for token in whole.step(1, window)]
        assert saved == whole.state()
        samples += samples_in(more, window)
    samples += samples_in(whole.step(corpus.size // 7 + 1, 7), 7)
    corpus.check(samples)


def test_the_samples_of_a_step_come_from_every_reader_s_long_document():
    corpus = Books([-40] * 16, longest=60)
    rank = Rank(corpus, stream_readers=8)
    steps = [samples_in(rank.step(16, 10), 10) for _ in range(corpus.size // 160)]
    for step in steps[: len(steps) * 9 // 10]:
        assert len({corpus.shard_of[token] for sample in step for token in sample if token > EOS}) >= 8
    assert corpus.check([sample for step in steps for sample in step]) < 8


def test_long_documents_are_read_side_by_side_and_little_ahead():
    corpus = Books([-400] * 8, longest=20)
    rank = Rank(corpus)
    for _ in range(50):
        rank.step(16, 10)
    given = 50 * 160 / 8 / 10.5  # pieces of each
    assert all(0.8 * given < corpus.read[shard] < 1.4 * given for shard in range(8))
    wanted = rank.stream.schedule.targets(8000, range(8), stalled=False)
    assert sorted(wanted) == [*range(8)] and all(1900 < tokens < 2100 for _, tokens in wanted.values())


def test_records_keep_their_share_and_their_shuffle_beside_long_documents():
    corpus = Books([-600, 600, -600])
    samples = samples_in(Rank(corpus, shuffle_buffer=50).step(600, 10), 10)
    records = [[token for token in sample if corpus.shard_of.get(token) == 1] for sample in samples]
    for start in range(0, 600, 100):
        assert 30 < sum(map(bool, records[start : start + 100])) < 55
    assert (tokens := [*itertools.chain(*records)]) != sorted(tokens)
    assert corpus.check(samples) == 0


def test_without_shuffling_long_documents_come_in_the_order_of_the_files():
    corpus = Books([-9, 4, -1, -7, -5, 3])
    expected = [token for document in corpus.documents for token in (BOS, *document, EOS)]
    assert Rank(corpus, shuffle=False).step(corpus.size, 2) == expected * 2


def test_a_held_out_long_document_leaves_the_others_unbroken():
    corpus, kept = Books([-30, 20, -30, -30]), Books([-30, 20, -30])
    corpus.text = corpus.text._replace(excluded=frozenset([3]))
    kept.check(samples_in(Rank(corpus, shuffle_buffer=5).step(kept.size // 3, 7), 7))


def test_a_long_document_that_is_cut_short_stops_by_name():
    corpus = Books([-30, -30])
    rank = Rank(corpus)
    rank.step(4, 10)
    state, text = rank.state(), corpus.text
    corpus.text = text._replace(open=lambda shard, start: Opened(Corpus([0, 0]), shard, start))
    with pytest.raises(RunError, match="numbers was cut short"):
        Rank(corpus, saved=state).step(50, 50)


def test_a_stream_that_is_emptied_stops_by_name():
    corpus = Corpus([9, 9])
    rank = Rank(corpus)
    rank.step(1, 10)
    corpus.shards[:] = [], []
    with pytest.raises(RunError, match="numbers has no documents left"):
        rank.step(50, 50)


def test_one_rank_ends_the_wait_of_all_for_a_reader_that_hangs():
    corpus, entered, released = Corpus([9, 9, 9]), threading.Event(), threading.Event()
    text = corpus.text
    corpus.text = text._replace(open=lambda *place: (entered.set(), released.wait(60), text.open(*place))[2])

    def work(exchange):
        rank = Rank(corpus, Peers(exchange, [range(3)]))
        if exchange.rank == 2:
            threading.Thread(target=lambda: (entered.wait(), rank.loader.give_up(RunError("enough")))).start()
        with pytest.raises(RunError, match="enough"):
            rank.step(1, 10)

    try:
        on_threads(3, work)
    finally:
        released.set()
