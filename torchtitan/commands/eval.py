"""`torchtitan eval`."""

import argparse
import json
import math
from dataclasses import asdict
from typing import Any

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.flags import parse_flags
from torchtitan.config.keys import fewest_ranks, replace
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.data.spec import SourceSpec, held_out_sources
from torchtitan.errors import InputError
from torchtitan.evaluation.launch import TASK_KEYS, note_idle_flags, rank_count, run_on_ranks
from torchtitan.evaluation.tasks.selection import TaskSelection
from torchtitan.layout.degrees import resolve_layout
from torchtitan.runtime.machine import detect_device

_USED = (
    "parallelism.",
    "compile.",
    "data.text_field",
    "data.messages_field",
    "data.chat_",
    "data.cache_dir",
    "data.token_dtype",
    "data.keep_duplicate_files",
    "checkpoint.accept_changes",
    "data.document_masking",
    "validation.local_batch_size",
    "validation.steps",
)


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "eval", evaluate)
    parser.add_argument("--checkpoint", required=True, help="a step-N folder, a Hugging Face folder or a hub id")
    parser.add_argument(
        "--data", metavar="PATH", help="text, tokens or conversations; default: the data of [validation]"
    )
    parser.add_argument("--tasks", metavar="A,B", help="lm-evaluation-harness tasks, in place of held-out data")
    parser.add_argument("--include-path", metavar="DIR", help="a folder of your own task files")
    parser.add_argument("--limit", type=at_least(1), help="score only the first so many documents of each task")
    parser.add_argument("--num-fewshot", type=at_least(0), help="solved examples in each prompt; default: the task's")
    parser.add_argument(
        "--seq-len",
        type=at_least(1),
        help="default: for tasks, the context length; for data, the longest that it trained on, else up to 2048",
    )
    parser.add_argument("--ranks", type=at_least(1), help="default: the fewest that the degrees need")
    parser.add_argument("--json", action="store_true")


def evaluate(arguments: argparse.Namespace) -> int:
    """Reports a checkpoint's loss, perplexity and next-token accuracy on held-out data, or its scores on tasks."""
    config = load_config(arguments.flags, rank_count(arguments.ranks, 1), detect_device)
    ranks = rank_count(arguments.ranks, fewest_ranks(config))
    resolve_layout(config.parallelism, ranks)
    if arguments.tasks is not None:
        return _evaluate_tasks(arguments, config, ranks)
    for flag in ("include_path", "limit", "num_fewshot"):
        if getattr(arguments, flag) is not None:
            raise InputError(f"--{flag.replace('_', '-')} applies to tasks. Give --tasks too, or leave it out.")
    note_idle_flags(arguments.flags, _used(arguments, config), "eval")
    data = held_out_sources(config)
    if arguments.data:
        data = {
            arguments.data: SourceSpec(None, arguments.data, config.data.text_field, path_key="--data", held_out=True)
        }
    elif not data:
        raise InputError("Give --data PATH or --tasks A,B, or name a dataset as --validation.dataset.")
    if config.validation.steps == 0:
        raise InputError("validation.steps = 0 would score nothing. Use at least 1, or -1 for all the data.")
    config = _with_length(arguments, config)

    from torchtitan.evaluation import checkpoint_loss

    if (result := run_on_ranks(ranks, checkpoint_loss.evaluate, config, arguments.checkpoint, data)) is None:
        return 0
    if arguments.json:
        print(json.dumps(_finite(asdict(result))))
    else:
        print(f"loss        {result.loss:.5f}")
        print(f"perplexity  {result.perplexity:.3f}")
        print(f"accuracy    {result.accuracy:.2%}")
        if result.bits_per_byte is not None:
            print(f"bits/byte   {result.bits_per_byte:.5f}")
        print(f"tokens      {result.tokens:,}, in sequences of {result.seq_len:,}, in {result.precision}")
        for name, each in result.sources.items() if len(result.sources) > 1 else ():
            bits = f", bits/byte {each['bits_per_byte']:.5f}" if "bits_per_byte" in each else ""
            print(
                f"  {name}: loss {each['loss']:.5f}, accuracy {each['accuracy']:.2%}{bits}, tokens {each['tokens']:,}"
            )
    return 0


def _evaluate_tasks(arguments: argparse.Namespace, config: Config, ranks: int) -> int:
    if arguments.data:
        raise InputError("--tasks and --data are two evaluations. Run the command once for each.")
    if not (names := tuple(filter(None, map(str.strip, arguments.tasks.split(","))))):
        raise InputError("--tasks names no task. Give names with commas between them, such as hellaswag,piqa.")
    selection = TaskSelection(names, arguments.include_path, arguments.limit, arguments.num_fewshot)
    selection.check()
    note_idle_flags(arguments.flags, (*TASK_KEYS, *_length_keys(arguments, config)), "eval --tasks")

    from torchtitan.evaluation.tasks.checkpoint_scores import evaluate_tasks

    result = run_on_ranks(ranks, evaluate_tasks, _with_length(arguments, config), arguments.checkpoint, selection)
    if result is None:
        return 0
    if arguments.json:
        print(json.dumps(_finite(asdict(result))))
        return 0
    rows = [(task, metric, value) for task, row in result.tasks.items() for metric, value in row.items()]
    widths = max(map(len, result.tasks), default=0), max((len(metric) for _, metric, _ in rows), default=0)
    for task, metric, value in rows:
        form = ".4f" if abs(value) < 1e6 else ".4e"
        error = f" +- {result.stderr[task][metric]:{form}}" if metric in result.stderr[task] else ""
        print(f"{task:<{widths[0]}}  {metric:<{widths[1]}}  {value:{form}}{error}")
    print(f"in sequences of up to {result.seq_len:,} tokens, in {result.precision}")
    return 0


def _finite(value: Any) -> Any:
    """Replaces each number that is not finite with None, since JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _with_length(arguments: argparse.Namespace, config: Config) -> Config:
    flagged = config.training.seq_len if "training.seq_len" in parse_flags(arguments.flags) else None
    return replace(config, {"validation.seq_len": arguments.seq_len or config.validation.seq_len or flagged})


def _length_keys(arguments: argparse.Namespace, config: Config) -> tuple[str, ...]:
    if arguments.seq_len:
        return ()
    return ("validation.seq_len",) if config.validation.seq_len else ("validation.seq_len", "training.seq_len")


def _used(arguments: argparse.Namespace, config: Config) -> tuple[str, ...]:
    counted, splits = config.validation.steps > 0, bool(config.validation.split and not arguments.data)
    conditions = {
        **dict.fromkeys(("validation.dataset", "validation.sources", "validation.split"), not arguments.data),
        **dict.fromkeys(("training.dataset", "data.sources", "data.streaming"), splits),
        "training.bitwise": True,
        "training.global_batch_size": counted,
        "training.local_batch_size": counted and config.training.global_batch_size < 1,
    }
    return (*_USED, *_length_keys(arguments, config), *(key for key, holds in conditions.items() if holds))
