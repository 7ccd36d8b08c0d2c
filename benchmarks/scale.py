"""What rank 0 pays as a job grows, as a Markdown table. It needs Linux, and one machine.

python -m benchmarks.scale [--ranks 8 64 512 4096]

The state is Llama 405B's with TP 8. An estimate, made from a part of the blocks, has a `~`.
"""

import argparse
import sys

from benchmarks import scale_control, scale_state
from benchmarks.scale_state import Figure, in_a_child


def _shown(figure: Figure, unit: float = 1) -> str:
    value = figure.value / unit
    text = f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
    return f"~{text}" if figure.extrapolated else text


def column(ranks: int) -> dict[str, str]:
    """Each measure has a process of its own, so that none inherits another's groups or memory."""
    step = in_a_child(scale_control.per_step, ranks)
    initialisation, save, resume = (
        in_a_child(measure, ranks) for measure in (scale_state.initialisation, scale_state.save, scale_state.resume)
    )
    return {
        "Sockets for control": str(in_a_child(scale_control.sockets, ranks)),
        "Control collectives in a step": f"{step.collectives:g}",
        "Those that the step waits for": f"{step.waited_for:g}",
        "Making the meshes, s": _shown(Figure(in_a_child(scale_control.mesh_seconds, ranks))),
        "Initialising the weights, s": _shown(initialisation["seconds"]),
        "A save's bookkeeping, s": _shown(save["seconds"]),
        "A save's memory, MB": _shown(save["memory"], 1e6),
        "A resume's bookkeeping, s": _shown(resume["seconds"]),
        "A resume's memory, MB": _shown(resume["memory"], 1e6),
        "Bytes that a resume reads, over its share": f"{resume['read_share'].value:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512, 4096], help="multiples of 8")
    counts, columns = parser.parse_args().ranks, []
    for ranks in counts:
        print(f"Measuring {ranks:,} ranks.", file=sys.stderr, flush=True)
        columns.append(column(ranks))
    print("| Ranks |", *(f"{ranks:,} |" for ranks in counts))
    print("|-|" + "-:|" * len(counts))
    for name in columns[0]:
        print(f"| {name} |", *(f"{each[name]} |" for each in columns))


if __name__ == "__main__":
    main()
