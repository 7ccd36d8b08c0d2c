"""`torchtitan replay`."""

import argparse
import json
import sys
from dataclasses import asdict

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.keys import fewest_ranks, replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.evaluation.launch import rank_count, run_on_ranks
from torchtitan.runtime.environment import RankInfo
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import open_folder
from torchtitan.storage.locations import user_cache

_LAUNCH = ("job.device", "comm.init_timeout_seconds")


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "replay", replay)
    parser.add_argument("--checkpoint", required=True, help="a step-N folder of the run")
    parser.add_argument("--steps", type=at_least(1), required=True, help="how many steps to run after it")
    parser.add_argument("--ranks", type=at_least(1), help="default: the GPUs, else what the TP and CP degrees need")
    parser.add_argument("--json", action="store_true")


def replay(arguments: argparse.Namespace) -> int:
    """Runs steps from a checkpoint again, and compares them with the run's record. Exits with 1 if they differ."""
    from torchtitan.verify.replay_config import CP, TP, UserSettings

    user = UserSettings.of(arguments.flags, rank_count(arguments.ranks, 1))
    if user.idle and RankInfo.from_environment().rank == 0:
        print(f"note: {', '.join(user.idle)}: no effect on replay.", file=sys.stderr)

    import torch

    from torchtitan.checkpoint.open import not_a_checkpoint
    from torchtitan.checkpoint.select import read_summary
    from torchtitan.checkpoint.store import owner_of
    from torchtitan.verify.replay import replay as run_steps

    folder = open_folder(arguments.checkpoint)
    with reported_as(InputError, f"Cannot read {folder}"):
        if (owner := owner_of(folder)) == "other":
            raise not_a_checkpoint(folder)
    if owner != "ours":
        raise InputError(f"{folder} is from PyTorch's torchtitan, whose runs have no record to compare with.")
    ran = read_summary(folder, list_files=False).state.settings
    given = {key: each.value for key, each in user.flags.items() if key.startswith(("parallelism.", *_LAUNCH))}
    # The watchdog leaves its evidence in the dump folder, which must not be the run's.
    own = {"job.device": "cpu" if ran.get("job.device") == "cpu" else "auto", "job.dump_folder": str(user_cache())}
    config = replace(Config(), own | {key: ran.get(key, 1) for key in (TP, CP)} | given)
    fewest, gpus = fewest_ranks(config), 0 if config.job.device == "cpu" else torch.cuda.device_count()
    ranks = rank_count(arguments.ranks, gpus // fewest * fewest or gpus or fewest)

    if (result := run_on_ranks(ranks, run_steps, config, folder, arguments.steps, user)) is None:
        return 0
    print(json.dumps({"ok": result.ok, **asdict(result)}) if arguments.json else result)
    return 0 if result.ok else 1
