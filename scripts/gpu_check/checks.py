"""The checks that suit a machine, the most valuable first."""

import math
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# What `verify --as-configured` must catch in one gradient, at each precision.
PLANTED = {"float32": 0.002, "bfloat16": 0.02, "float8": 0.12}

_TP, _CP, _PP = (f"--parallelism.{kind}_parallel_degree=2" for kind in ("tensor", "context", "pipeline"))
_JOB = ("--job.config_file=train_configs/llama3_8b.toml", "--model.n_layers=4")
_SHAPE_G = (
    *("--model.dim=2048", "--model.n_layers=16", "--model.n_heads=32", "--model.n_kv_heads=8"),
    *("--model.ffn_hidden_dim=8192", "--model.vocab_size=128256", "--training.seq_len=4096"),
)


@dataclass(frozen=True)
class Machine:
    description: str
    gpus: int  # 0 tries the script on CPU ranks
    memory: int = 0  # of the smallest GPU, in bytes
    has_float8: bool = False

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def ranks(self, multiple: int = 2) -> int:
        """The fewest that use every GPU and suit the layout. Those beyond the GPUs share one."""
        return math.ceil(max(self.gpus, 1) / multiple) * multiple

    @property
    def benchmark_batch(self) -> int:
        """Shape G has 4 sequences, with which the `transformers` loop outgrows 80 GB."""
        return 4 if self.memory > 120e9 else 2 if self.memory > 70e9 else 1


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # after `python -m`
    status: int = 0
    says: str = ""  # a crash ends with status 1 too, so the status alone does not show that an error was caught


@dataclass(frozen=True)
class Check:
    name: str
    title: str
    commands: tuple[Command, ...]


def checks_for(machine: Machine, scratch: Path) -> list[Check]:
    def verify(name: str, title: str, *flags: str, multiple: int = 2, plant: float = 0.0) -> Check:
        ranks = machine.ranks(multiple)
        words: tuple[str, ...] = ("torchtitan", "verify", "--as-configured", f"--ranks={ranks}")
        words += (f"--job.device={machine.device}", *_JOB)
        words += ("--training.local_batch_size=2", f"--training.global_batch_size={4 * ranks}")
        words += ("--training.mixed_precision_param=bfloat16", *flags)
        if plant:
            command = Command((*words, f"--plant-error={plant}"), 1, "The planted error was caught.")
        else:
            command = Command(words, 0, "OK: ")
        return Check(name, f"{title}, on {ranks} ranks", (command,))

    def planted(precision: str, *flags: str) -> Check:
        title = f"An error of {PLANTED[precision]:.1%} is caught in {precision}"
        return verify(f"planted-{precision}", title, *flags, plant=PLANTED[precision])

    float32 = "--training.mixed_precision_param=float32"
    float8 = ["--model.converters=float8", f"--quantize.linear.float8.emulate={str(not machine.has_float8).lower()}"]
    large = [_TP, *float8, "--compile.enable", "--activation_checkpoint.mode=full"]
    large += ["--quantize.linear.float8.enable_fsdp_float8_all_gather"]
    title = f"TP, compile and {'' if machine.has_float8 else 'emulated '}float8"
    if machine.ranks() == machine.gpus:  # symmetric memory needs a GPU for each rank
        large, title = [*large, "--parallelism.enable_async_tensor_parallel"], f"Async {title}"
    ring = "--parallelism.context_parallel_rotate_method=alltoall"
    schedule = "--parallelism.pipeline_parallel_schedule"
    hsdp = "--parallelism.data_parallel_replicate_degree=2"
    checks = [
        verify("fsdp", "The 8B job's FSDP, attention and bfloat16"),
        _resume(machine, scratch),
        verify("float8", title, *large),
        verify("pipeline", "An interleaved pipeline", _PP, f"{schedule}=Interleaved1F1B"),
        verify("cp", "Context parallelism", _CP),
        planted("bfloat16"),
        *([_benchmark(machine)] if machine.gpus else []),
        verify("ring", "A ring of context parallelism with document masking", _CP, ring, "--data.document_masking"),
        verify("tp-cp", "TP with context parallelism in float32", _TP, _CP, float32, multiple=4),
        verify("zero-bubble", "A zero-bubble pipeline with FSDP", _PP, f"{schedule}=ZBVZeroBubble", multiple=4),
        verify("hsdp", "HSDP with CPU offload", hsdp, "--training.enable_cpu_offload", multiple=4),
        planted("float8", *float8),
        planted("float32", float32),
    ]
    if machine.gpus > 1:
        checks.append(_speed(machine, scratch))
    return [*checks, _tests()] if machine.gpus else checks


def _train(machine: Machine, ranks: int, folder: Path) -> tuple[str, ...]:
    job = (f"--job.device={machine.device}", f"--job.dump_folder={folder}", "--training.dataset=synthetic")
    return "torchtitan", "train", f"--ranks={ranks}", *job, "--metrics.log_freq=1"


def _resume(machine: Machine, scratch: Path) -> Check:
    words = _train(machine, machine.ranks(), scratch / "resume")
    words += ("--training.steps=4", "--training.local_batch_size=1", "--training.seq_len=256")
    words += ("--checkpoint.enable", "--checkpoint.interval=2", "--checkpoint.async_mode=async")
    commands = Command(words), Command((*words, "--checkpoint.load_step=2"), says="Resuming from")
    return Check("resume", f"A job trains, saves and resumes, on {machine.ranks()} ranks", commands)


def _benchmark(machine: Machine) -> Check:
    words = ("benchmarks.step", "--shapes=G", "--no-growth", f"--batch={machine.benchmark_batch}")
    sides = ("transformers", "torchtitan-compiled", *["torchtitan-float8"] * machine.has_float8)
    title = f"Shape G at a batch of {machine.benchmark_batch} beside the `transformers` loop, on one GPU"
    return Check("benchmark", title, (Command((*words, "--sides", *sides)),))


def _speed(machine: Machine, scratch: Path) -> Check:
    words = (*_train(machine, machine.gpus, scratch / "speed"), *_SHAPE_G, "--training.steps=12", "--compile.enable")
    words += (f"--training.local_batch_size={machine.benchmark_batch}", "--activation_checkpoint.mode=none")
    return Check("speed", f"Shape G under FSDP, on {machine.gpus} GPUs", (Command(words),))


def _tests() -> Check:
    # Collecting the other files would need every package of the `dev` extra.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text()]
    words = ("pytest", "--all", "-m", "cuda", "-v", "--tb=short", *(str(file.relative_to(ROOT)) for file in files))
    return Check("tests", "The CUDA tests, on one GPU", (Command(words),))
