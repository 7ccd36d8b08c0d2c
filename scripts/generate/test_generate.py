"""`torchtitan generate`, under the options of PyTorch's torchtitan. Any other option is passed on."""

import argparse
import os
import sys

from torchtitan.commands.main import run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", help="a TOML file")
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--prompt", default="")
    parser.add_argument("--prompt_file", help="in place of --prompt")
    parser.add_argument("--max_new_tokens", default="32")
    parser.add_argument("--batch_size", default="1", help="samples of the prompt")
    parser.add_argument("--top_k")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--out", nargs="?", const="", metavar="FILE", help="print the result as JSON, or write it")
    parser.add_argument("--ranks", default=os.environ.get("WORLD_SIZE", "1"))
    given, others = parser.parse_known_args()  # among the others, --temperature and --seed keep their names
    options = {
        "job.config_file": given.config,
        "checkpoint": given.checkpoint,
        "prompt-file" if given.prompt_file else "prompt": given.prompt_file or given.prompt,
        "max-new-tokens": given.max_new_tokens,
        "samples": given.batch_size,
        "top-k": given.top_k,
        "debug.deterministic": given.deterministic or None,
        "output": given.out or None,
        "ranks": given.ranks,
    }
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    if given.out == "":
        words.append("--json")
    return run(["generate", *words, *others])


if __name__ == "__main__":
    sys.exit(main())
