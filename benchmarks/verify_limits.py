"""Measures what rounding does to `verify --as-configured`: `python -m benchmarks.verify_limits`.

The layouts are right, so every difference from the float32 reference is rounding. Each is the shipped 8B job with
`--layers` layers, as `verify` shrinks it.
"""

import argparse
import itertools
from pathlib import Path

from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.device import has_gpus_for
from torchtitan.verify.comparison import Trace, compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import plan_trial

JOB = Path(__file__).parent.parent / "train_configs" / "llama3_8b.toml"
TP, CP, PP = (f"--parallelism.{kind}_parallel_degree=2" for kind in ("tensor", "context", "pipeline"))
LAYOUTS = {
    "fsdp": ["--model.attention=sdpa", "--training.local_batch_size=1"],
    "tp": [TP],
    "cp": [CP, "--model.attention=sdpa", "--data.document_masking"],
    "ring": [CP, "--parallelism.context_parallel_rotate_method=alltoall"],
    "pp": [PP, "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble", "--activation_checkpoint.mode=none"],
    "compiled": [TP, "--compile.enable"],
}
PRECISIONS = {
    "float32": ["--training.mixed_precision_param=float32"],
    "bfloat16": ["--training.mixed_precision_param=bfloat16"],
    "float8": ["--training.mixed_precision_param=bfloat16", "--model.converters=float8"],
}
MEASURES = ("loss", "grad_norm", "grad", "tensor", "scale", "update", "matrix_update")
RANKS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, epilog="Other flags go to the job.")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--layers", nargs="+", type=int, default=[4])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments, more = parser.parse_known_args()
    device, ok = "cuda" if has_gpus_for(RANKS) else "cpu", True
    print(f"| Precision | Layout | Layers | Seed | {' | '.join(MEASURES)} | Verdict |\n{'|-' * 12}|")
    for layers, seed in itertools.product(arguments.layers, arguments.seeds):
        references: dict[str, Trace] = {}
        for precision, layout in itertools.product(arguments.precisions, arguments.layouts):
            job = [f"--job.config_file={JOB}", f"--model.n_layers={layers}", f"--debug.seed={seed}"]
            job += ["--training.global_batch_size=2", "--training.local_batch_size=2"]
            config = load_config([*job, *LAYOUTS[layout], *PRECISIONS[precision], *more], RANKS)
            trial = plan_trial(config, RANKS, 0, device == "cpu", as_configured=True)
            if (key := to_toml(trial.reference)) not in references:
                (references[key],) = run_ranks(1, device, trace, trial.reference)
            result = compare(references[key], run_ranks(RANKS, device, trace, trial.layout), precision)
            cells = " | ".join(f"{getattr(result, f'max_{measure}_error'):.1e}" for measure in MEASURES)
            verdict = "ok" if result.ok else "MISMATCH"
            print(f"| {precision} | {layout} | {layers} | {seed} | {cells} | {verdict} |", flush=True)
            ok &= result.ok
    raise SystemExit(not ok)


if __name__ == "__main__":
    main()
