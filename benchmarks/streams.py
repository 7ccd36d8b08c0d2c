"""What a stream covers, fetches, mixes and costs: `python -m benchmarks.streams WHAT [--scale 1 10]`."""

import argparse
import collections
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import resource
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.stream_server import DOCUMENT, serving, write_corpus
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.stream.assignment import AssignmentKey, ShardAssigner
from torchtitan.data.stream.readers import BlockReport, ReaderCursor
from torchtitan.data.stream.schedule import Shuffle, StreamPosition
from torchtitan.data.stream.source import READERS
from torchtitan.data.stream.text_schedule import TextSchedule
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.exchange import lines_of
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.feed import Feed, open_feed

SHARDS, DOCUMENTS = 100, 10_000
MEGABYTE = 10**6
_BATCH, _SEQ_LEN, _RUNS = 8, 8192, 3  # of each rank in `rate`


def config_of(cache: Path, batch: int, seq_len: int, *flags: str, ranks: int = 1) -> Config:
    sizes = [f"--training.local_batch_size={batch // ranks}", f"--training.seq_len={seq_len}"]
    return load_config(["--debug.seed=0", f"--data.cache_dir={cache}", *sizes, *flags], ranks)


def feed_of(world: World, config: Config) -> Feed:
    tokenizer = load_tokenizer(config.model.tokenizer_path)
    recipe = runnable_recipe(config, world.size, tokenizer.vocab_size)
    return open_feed(recipe, tokenizer, Meshes(recipe.layout, "cpu"), world)


def tokens_of(feed: Feed) -> list[int]:
    ((tokens, _, labels),) = feed.next().local_batches
    return np.concatenate([tokens, labels[:, -1:]], axis=1).ravel().tolist()


def numbered(url: str, first: int = 0, count: int = SHARDS) -> str:
    return f"{url}/corpus/{{{first:05}..{first + count - 1:05}}}.jsonl.gz"


def sent_by(url: str) -> int:
    with urllib.request.urlopen(f"{url}/sent") as answer:
        return int(answer.read())


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def in_a_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _documents_by_step(feed: Feed) -> Iterator[list[tuple[int, int]]]:
    """Reads each document's topic and number from the text of the tokens."""
    tokenizer, rest = load_tokenizer(), ""
    while True:
        text = rest + tokenizer.decode(tokens_of(feed))
        found = list(DOCUMENT.finditer(text))
        rest = text[found[-1].end() if found else 0 :][-100:]
        yield [(int(match[1]), int(match[2])) for match in found]


def _epoch(world: World, config: Config, url: str, documents: int) -> dict[str, Any]:
    before, seen, topics, fetched = sent_by(url), set[int](), [], {}
    for step in _documents_by_step(feed_of(world, config)):
        topics.append({topic for topic, _ in step})
        if len(seen) < 0.9 * documents:
            fetched = {"until nine tenths": sent_by(url) - before}
        for _, number in step:
            if number in seen:
                spread = [len(set().union(*topics[at : at + 10])) for at in range(max(1, len(topics) - 9))]
                return fetched | {"distinct": len(seen), "fetched": sent_by(url) - before, "topics": spread}
            seen.add(number)
    raise AssertionError


def epoch(folder: Path, scale: int) -> None:
    documents, size = write_corpus(folder / "corpus", SHARDS, DOCUMENTS * scale), bytes_in(folder / "corpus")
    print(f"{documents:,} documents in {SHARDS} shards, {size / MEGABYTE:.1f} MB compressed")
    with serving(folder) as url:
        for batch, seq_len, quarter in ((8, 512, True), (1000, 64, False), (4096, 32, False)):
            bound = [f"--data.download_cache_gb={size / 4e9}"] * quarter
            cache = folder / f"cache-{batch}"
            config = config_of(cache, batch, seq_len, f"--training.dataset_path={numbered(url)}", *bound)
            (found,) = run_ranks(1, "cpu", _epoch, config, url, documents)
            spread = np.array(found["topics"])
            print(
                f"batch {batch:,} x {seq_len}{', with a cache for a quarter of the corpus' if quarter else ''}:\n"
                f"  coverage: {found['distinct']:,} of {documents:,} documents before the first one comes again\n"
                f"  traffic: {found['until nine tenths'] / size:.2f} times the corpus at nine tenths of the epoch, and "
                f"{found['fetched'] / size:.2f} once the next has begun; the cache holds {bytes_in(cache) / size:.2f}\n"
                f"  mixing: ten steps draw on at least {spread.min()} topics, and on {np.median(spread):.0f} as a rule"
            )


def _until(world: World, config: Config, documents: int) -> dict[str, Any]:
    feed = feed_of(world, config)
    steps = _documents_by_step(feed)
    while documents > 0:
        documents -= len(next(steps))
    return {"state": feed.state(), "next": tokens_of(feed)}


def _resumed(world: World, config: Config, state: dict[str, Any]) -> list[int]:
    feed = feed_of(world, config)
    feed.restore(state)
    return tokens_of(feed)


def resume(folder: Path, scale: int) -> None:
    shards = 10 * SHARDS
    documents, size = write_corpus(folder / "corpus", shards, DOCUMENTS * scale), bytes_in(folder / "corpus")
    print(f"{documents:,} documents in {shards:,} shards, {size / MEGABYTE:.1f} MB compressed; a resume half-way")
    with serving(folder) as url:
        flags = f"--training.dataset_path={numbered(url, 0, shards)}", f"--data.download_cache_gb={size / 2e9}"
        (saved,) = run_ranks(1, "cpu", _until, config_of(folder / "kept", 8, 512, *flags), documents // 2)
        for cache, words in (("kept", "with a cache for half of the corpus"), ("new", "on a new node")):
            before = sent_by(url)
            (tokens,) = run_ranks(1, "cpu", _resumed, config_of(folder / cache, 8, 512, *flags), saved["state"])
            assert tokens == saved["next"]
            print(f"  {words}: {(sent_by(url) - before) / size:.3f} of the corpus fetched for the first step")
    print(f"  the position takes {len(json.dumps(saved['state']['sources'])):,} bytes")


def _watched(world: World, config: Config, steps: int) -> tuple[int, float]:
    process, most = psutil.Process(), [0]

    def watch() -> None:
        while True:
            most[0] = max(most[0], process.num_fds())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    feed = feed_of(world, config)
    for _ in range(steps):
        feed.next()
    return most[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MEGABYTE


def _under_the_limit(config: Config, steps: int) -> tuple[int, float]:
    from torchtitan.runtime.world import join_world

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with join_world("cpu", config.comm) as world:
        return _watched(world, config, steps)


def resources(folder: Path, scale: int) -> None:
    sources, each = 200, 50
    documents = write_corpus(folder / "corpus", sources * each, 5 * DOCUMENTS * scale)
    with serving(folder, faulty=False) as url:
        tables = ", ".join(f'{{path = "{numbered(url, index * each, each)}"}}' for index in range(sources))
        files, megabytes = in_a_process(
            _under_the_limit, config_of(folder / "cache", 4096, 512, f"--data.sources=[{tables}]"), 4
        )
    print(
        f"{documents:,} documents in {sources * each:,} shards of {sources} sources, batch 4,096 x 512 on one rank "
        f"under ulimit -n 256: at most {files} descriptors and {megabytes:,.0f} MB"
    )


def _timed(steps: Iterator[int], tokens: int) -> tuple[float, float]:
    """Returns the tokens per second of all threads' CPU time, and per second of the clock."""
    next(steps)
    cpu, clock, done = time.process_time(), time.perf_counter(), 0
    while done < tokens:
        done += next(steps)
    return done / (time.process_time() - cpu), done / (time.perf_counter() - clock)


def _our_rate(world: World, config: Config, tokens: int) -> tuple[float, float]:
    feed = feed_of(world, config)
    return _timed((feed.next().tokens for _ in itertools.count()), tokens)


def _datasets_rate(files: list[str], path: str | None, tokens: int) -> tuple[float, float]:
    """Measures the rate at which `datasets` shuffles, tokenises in batches, and packs."""
    import datasets
    import torch

    tokenizer = load_tokenizer(path)
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True).shuffle(0, buffer_size=1000)
    stream = stream.map(lambda rows: {"ids": tokenizer.encode_batch(rows["text"])}, batched=True, remove_columns="text")

    def steps() -> Iterator[int]:
        ids: list[int | None] = []
        for row in itertools.chain.from_iterable(itertools.repeat(stream)):
            ids += [tokenizer.bos_id or 0, *row["ids"], tokenizer.eos_id or 0]
            if len(ids) >= (size := _BATCH * (_SEQ_LEN + 1)):
                batch, ids = torch.from_numpy(np.array(ids[:size]).reshape(_BATCH, -1)), ids[size:]
                yield batch[:, 1:].numel()

    return _timed(steps(), tokens)


def rate(folder: Path, scale: int, tokenizer: str | None = None) -> None:
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1"}
    write_corpus(folder / "corpus", SHARDS, DOCUMENTS * scale)
    tokens = min(2 * MEGABYTE * scale, 6 * MEGABYTE)
    chosen = [f"--model.tokenizer_path={tokenizer}"] if tokenizer else []
    local = f"--training.dataset_path={folder / 'corpus'}", "--data.streaming", *chosen
    files, found = sorted(map(str, (folder / "corpus").iterdir())), collections.defaultdict(list)
    with serving(folder) as url:
        remote = f"--training.dataset_path={numbered(url)}", *chosen
        for run in range(_RUNS):
            found["datasets, local files"].append(in_a_process(_datasets_rate, files, tokenizer, tokens))
            for words, ranks, flags in (("local files", 1, local), ("the server", 1, remote), ("two ranks", 2, local)):
                config = config_of(folder / f"cache-{run}", _BATCH * ranks, _SEQ_LEN, *flags, ranks=ranks)
                rates = run_ranks(ranks, "cpu", _our_rate, config, tokens)
                found[f"ours, {words}"].append((1 / sum(1 / cpu for cpu, _ in rates), rates[0][1]))
    for words, runs in found.items():
        cpu, clock = np.array(runs).T / 1e6
        print(
            f"{words}: {np.median(cpu):.2f} million tokens a second of CPU ({cpu.min():.2f} to {cpu.max():.2f}), and "
            f"{np.median(clock):.2f} million a second of the clock"
        )


def schedule() -> None:
    """What every rank does, whichever shards it reads: it unpickles all blocks' lengths and follows the schedule."""
    gc.disable()  # as in training
    chance, step = np.random.default_rng(0), 4096 * 8193
    key, shuffle = AssignmentKey(0, READERS), Shuffle(0, 1000)
    plan = TextSchedule("", ShardAssigner([10**10] * 1000, key), shuffle, StreamPosition(key, shuffle))
    totals, blocks = [0] * READERS, list[BlockReport]()
    while min(totals) < 1.5 * step / READERS:
        reader, lengths = totals.index(min(totals)), chance.geometric(1 / 500, 16).tolist()
        totals[reader] += sum(lengths)
        blocks.append(BlockReport((0, reader), lengths, ReaderCursor(0, 0, FileCursor(len(blocks)), totals[reader])))
    news, began = pickle.dumps(blocks), time.process_time()
    for block in pickle.loads(news):
        plan.add(block)
    taken = sum(int(spans.lengths.sum()) for spans in plan.take(2 * step, 8193))
    seconds = (time.process_time() - began) * step / taken
    print(f"a step of 4,096 x 8,192: {seconds * 1000:.0f} ms of CPU and {len(news) * step / taken / 1e3:.0f} kB a rank")
    for ranks in (8, 64, 512, 4096):
        print(f"{ranks:,} ranks: {sum(len(line) - 1 for line in lines_of(0, ranks))} neighbours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["epoch", "resume", "resources", "rate", "schedule"])
    parser.add_argument("--scale", type=int, nargs="+", default=[1, 10], help="times the corpus")
    parser.add_argument("--tokenizer", help="for rate; default: the packaged one")
    arguments = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    if arguments.what == "schedule":
        schedule()
        return
    for scale in arguments.scale:
        with tempfile.TemporaryDirectory() as folder:
            if arguments.what == "rate":
                rate(Path(folder), scale, arguments.tokenizer)
            else:
                {"epoch": epoch, "resume": resume, "resources": resources}[arguments.what](Path(folder), scale)


if __name__ == "__main__":
    main()
