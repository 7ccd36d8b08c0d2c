"""The checks that suit a machine, the most valuable first."""

import math
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# What `verify --as-configured` must catch in one gradient, at each precision.
PLANTED = {"float32": 0.002, "bfloat16": 0.02, "float8": 0.12}
CAUGHT = "The planted error was caught."
FIGURES = "figures: "  # a line that starts with it holds a JSON object for the results
SECONDS_EACH = 120
OPENING_SECONDS = 480  # for the parity checks and the benchmark, counted from the start of the call
PROBE = "two-ranks"

_PROGRAMS = "scripts.gpu_check.programs"
_TP, _CP, _PP, _EP = (f"--parallelism.{kind}_parallel_degree=2" for kind in ("tensor", "context", "pipeline", "expert"))
_EAGER, _COMPILED = "--compile.enable=false", "--compile.enable=true"
_BY_OPERATOR = ("--activation_checkpoint.mode=selective", "--activation_checkpoint.selective_ac_option=op")
_SHORT = "--training.seq_len=64"  # for a CPU, which may only emulate bfloat16
_DENSE = ("--job.config_file=train_configs/llama3_8b.toml", "--model.n_layers=4")
_SPARSE = ("--job.config_file=train_configs/qwen3_30b_a3b.toml", "--model.n_layers=2", "--model.vocab_size=151936")
_FOUR_OF_QWEN = ("--model.n_layers=4", "--model.vocab_size=248320")
_HYBRID = ("--job.config_file=train_configs/qwen3_5_9b.toml", *_FOUR_OF_QWEN)
_SPARSE_HYBRID = ("--job.config_file=train_configs/qwen3_5_35b_a3b.toml", *_FOUR_OF_QWEN)
_GPT_OSS = ("--job.config_file=train_configs/gpt_oss_20b.toml", "--model.n_layers=2", "--model.vocab_size=201088")
_WIDTHS_OF_G = ("--model.dim=2048", "--model.n_heads=32", "--model.n_kv_heads=8", "--model.ffn_hidden_dim=8192")
_SHAPE_G = (*_WIDTHS_OF_G, "--model.n_layers=16", "--model.vocab_size=128256", "--training.seq_len=4096")


@dataclass(frozen=True)
class Machine:
    description: str
    gpus: int  # 0 tries the script on CPU ranks
    memory: int = 0  # of the smallest GPU, or of the host if that has less, in bytes
    has_float8: bool = False
    cores: int = 1
    identity: str = ""  # tells it from another machine of the same kind

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def ranks(self, multiple: int = 2) -> int:
        """Returns the fewest ranks that use every GPU and suit the layout. Ranks beyond the GPUs share one."""
        return math.ceil(max(self.gpus, 1) / multiple) * multiple

    @property
    def micro_batch(self) -> int:
        """How many of shape G's 4 sequences our job takes at once."""
        return 4 if self.memory > 70e9 else 1

    @property
    def baseline_micro_batch(self) -> int:
        """How many sequences the `transformers` loop takes at once. With all 4, it outgrows 80 GB."""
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
    seconds: float = SECONDS_EACH
    weight: int = 0  # its claim on the opening's time, or 0 for a check that follows the opening
    memory: float = math.inf  # an estimate in bytes, for a check that may run beside others
    needs: str = ""  # the check that has to pass first


def checks_for(machine: Machine, scratch: Path) -> list[Check]:
    probe = Command((f"{_PROGRAMS}.two_ranks", machine.device), says="OK: ")
    sparse = _parity(
        machine, "Experts, compiled: Qwen3 30B-A3B", *_flavor("qwen3", "30B-A3B"), _COMPILED, *_BY_OPERATOR
    )
    return [
        *_parity_checks(machine),
        *_benchmarks(machine),
        Check(PROBE, "Two ranks connect and exchange tensors", (probe,), seconds=30),
        *_bits_on_one_rank(machine, scratch),
        *_layers(machine, scratch),
        *_layouts(machine, scratch),
        Check("compiled-experts", *sparse),
        *([_speed(machine, scratch)] if machine.gpus > 1 else []),
        *(_tests() if machine.gpus else []),
    ]


def _flavor(family: str, flavor: str) -> tuple[str, str]:
    return f"--model.name={family}", f"--model.flavor={flavor}"


def _parity(machine: Machine, title: str, *flags: str, kind: str = "training") -> tuple[str, tuple[Command]]:
    words = (f"{_PROGRAMS}.parity", kind, f"--job.device={machine.device}", *flags)
    if not machine.gpus:
        title, words = f"{title}, shrunk", (*words, "--shrink", _SHORT)
    return title, (Command(words, 1, CAUGHT) if "--plant-error" in flags else Command(words, 0, "OK: "),)


def _parity_checks(machine: Machine) -> list[Check]:
    def check(name: str, gigabytes: int, title: str, *flags: str, kind: str = "training") -> Check:
        return Check(f"parity-{name}", *_parity(machine, title, *flags, kind=kind), weight=4, memory=gigabytes * 1e9)

    window = () if machine.gpus else ("--model.sliding_window=24",)
    return [
        check("dense", 10, "A dense layer: Llama 3 8B", *_flavor("llama3", "8B")),
        check("experts", 17, "Experts: Qwen3 30B-A3B", *_flavor("qwen3", "30B-A3B")),
        check(
            "latent", 5, "Latent attention: DeepSeek-V3 16B", *_flavor("deepseek_v3", "16B"), "--model.moe.n_experts=0"
        ),
        check("windows", 5, "A sliding window: Gemma 3 4B", *_flavor("gemma3", "4B"), *window),
        check("muon", 6, "Muon: shape G", *_WIDTHS_OF_G, "--optimizer.name=Muon"),
        check("snapshots", 5, "Snapshots: shape G", *_WIDTHS_OF_G, kind="snapshots"),
        check("tasks", 7, "The scores of tasks: shape G", *_WIDTHS_OF_G, kind="tasks"),
        check("compiled", 5, "A dense layer, compiled: shape G", *_WIDTHS_OF_G, _COMPILED),
        check(
            "planted", 5, f"An error of {PLANTED['bfloat16']:.0%} is caught: shape G", *_WIDTHS_OF_G, "--plant-error"
        ),
    ]


def _layers(machine: Machine, scratch: Path) -> list[Check]:
    """Makes the checks of one rank for which the opening has no memory left."""
    recurrent, gated = _flavor("qwen3_5", "9B"), (*_flavor("qwen3_5", "35B-A3B"), "--model.linear_attention_layers=[]")
    laptop = (*_train(machine, 1, scratch / "hybrid"), "--job.config_file=train_configs/hybrid.toml")
    laptop += ("--training.steps=12", "--validation.enable=false", _EAGER)
    return [
        Check("layer-recurrent", *_parity(machine, "Gated DeltaNet: Qwen3.5 9B", *recurrent)),
        Check("layer-gated", *_parity(machine, "Gated attention and a gated shared expert: Qwen3.5 35B-A3B", *gated)),
        Check("layer-sinks", *_parity(machine, "Sinks and clamped experts: gpt-oss 20B", *_flavor("gpt_oss", "20B"))),
        Check("hybrid", "The laptop's hybrid trains, on one rank", (Command(laptop),)),
    ]


def _benchmarks(machine: Machine) -> list[Check]:
    def check(name: str, title: str, side: str, micro_batch: int, weight: int) -> Check:
        shape = (
            ("--shape=G", f"--micro-batch={micro_batch}")
            if machine.gpus
            else ("--shape=S", "--layers=1", "--micro-batch=4")
        )
        command = Command((f"{_PROGRAMS}.benchmark", side, *shape), says="OK: ")
        return Check(
            f"benchmark-{name}",
            f"{'Shape G' if machine.gpus else 'A layer of shape S'}, {title}",
            (command,),
            weight=weight,
        )

    # A job with no flag compiles only on a GPU.
    title, side = ("with no flag", "torchtitan") if machine.gpus else ("compiled", "torchtitan-compiled")
    checks = [
        check("transformers", "in the `transformers` loop", "transformers", machine.baseline_micro_batch, 2),
        check("eager", "eager", "torchtitan-eager", machine.micro_batch, 2),
        check("compiled", title, side, machine.micro_batch, 4),
    ]
    if machine.has_float8 or not machine.gpus:
        checks.append(check("float8", "compiled in float8", "torchtitan-float8", machine.micro_batch, 4))
    return checks


def _bits_on_one_rank(machine: Machine, scratch: Path) -> list[Check]:
    batch = ("--training.local_batch_size=2", "--training.global_batch_size=4")
    job = (*batch, "--training.mixed_precision_param=bfloat16", _EAGER, *(() if machine.gpus else (_SHORT,)))
    verify = ("torchtitan", "verify", "--bitwise", "--ranks=1", f"--job.device={machine.device}", *_DENSE, *job)
    recomputed = Command((*verify, "--activation_checkpoint.mode=full"), says="OK: ")
    run = (*_train(machine, 1, scratch / "replay"), *job, "--training.bitwise", "--training.steps=6")
    run += ("--checkpoint.enable", "--checkpoint.interval=3")
    replay = ("torchtitan", "replay", f"--checkpoint={scratch}/replay/checkpoint/step-3", "--steps=3", "--ranks=1")
    return [
        Check("bitwise-recomputed", "Activation checkpointing changes no bit, on one rank", (recomputed,)),
        Check(
            "bitwise-replay",
            "A replay repeats a run's bits, on one rank",
            (Command(run), Command(replay, says="bit for bit: the run is bitwise")),
        ),
    ]


def _layouts(machine: Machine, scratch: Path) -> list[Check]:
    def verify(
        name: str, title: str, *flags: str, multiple: int = 2, plant: float = 0.0, job: tuple[str, ...] = _DENSE
    ) -> Check:
        ranks = machine.ranks(multiple)
        words: tuple[str, ...] = ("torchtitan", "verify", "--as-configured", f"--ranks={ranks}")
        words += (f"--job.device={machine.device}", *job)
        words += ("--training.local_batch_size=2", f"--training.global_batch_size={4 * ranks}")
        words += ("--training.mixed_precision_param=bfloat16", *flags)
        if not machine.gpus:
            words += (_SHORT,)
        if _COMPILED not in flags:
            words += (_EAGER, *_BY_OPERATOR)
        command = Command((*words, f"--plant-error={plant}"), 1, CAUGHT) if plant else Command(words, 0, "OK: ")
        return Check(name, f"{title}, on {ranks} ranks", (command,), needs=PROBE)

    def bitwise(name: str, title: str, *flags: str, multiple: int = 2, job: tuple[str, ...] = _DENSE) -> Check:
        return verify(f"bitwise-{name}", f"{title}, bit for bit", "--bitwise", *flags, multiple=multiple, job=job)

    def planted(precision: str, *flags: str) -> Check:
        title = f"An error of {PLANTED[precision]:.1%} is caught in {precision}"
        return verify(f"planted-{precision}", title, *flags, plant=PLANTED[precision])

    float32 = "--training.mixed_precision_param=float32"
    float8 = ["--model.converters=float8", f"--quantize.linear.float8.emulate={str(not machine.has_float8).lower()}"]
    large = [_TP, *float8, _COMPILED, "--activation_checkpoint.mode=full"]
    large += ["--quantize.linear.float8.enable_fsdp_float8_all_gather"]
    title = f"TP, compile and {'' if machine.has_float8 else 'emulated '}float8"
    if machine.ranks() == machine.gpus:  # symmetric memory needs a GPU for each rank
        large, title = [*large, "--parallelism.enable_async_tensor_parallel"], f"Async {title}"
    ring = "--parallelism.context_parallel_rotate_method=alltoall"
    schedule = "--parallelism.pipeline_parallel_schedule"
    hsdp = "--parallelism.data_parallel_replicate_degree=2"
    return [
        verify("fsdp", "The 8B job's FSDP, attention and bfloat16"),
        verify("ep", "Expert parallelism", _EP, job=_SPARSE),
        verify("muon", "Muon under FSDP", "--optimizer.name=Muon"),
        _resume(machine, scratch),
        bitwise("fsdp", "FSDP with Muon", "--optimizer.name=Muon"),
        verify("float8", title, *large),
        verify("pipeline", "An interleaved pipeline", _PP, f"{schedule}=Interleaved1F1B"),
        verify("cp", "Context parallelism", _CP),
        planted("bfloat16"),
        verify("ring", "A ring of context parallelism with document masking", _CP, ring, "--data.document_masking"),
        verify("sharded-experts", "Expert parallelism with FSDP", _EP, job=_SPARSE, multiple=4),
        verify("tp-cp", "TP with context parallelism in float32", _TP, _CP, float32, multiple=4),
        verify("zero-bubble", "A zero-bubble pipeline with FSDP", _PP, f"{schedule}=ZBVZeroBubble", multiple=4),
        verify("hsdp", "HSDP with CPU offload", hsdp, "--training.enable_cpu_offload", multiple=4),
        bitwise("pipeline", "A zero-bubble pipeline with FSDP", _PP, f"{schedule}=ZBVZeroBubble", multiple=4),
        bitwise("ep", "Expert parallelism", _EP, job=_SPARSE),
        verify("hybrid-cp", "Qwen3.5 9B with CP and document masking", _CP, "--data.document_masking", job=_HYBRID),
        verify("hybrid-ep", "Qwen3.5 35B-A3B with expert parallelism and MTP", _EP, job=_SPARSE_HYBRID),
        verify("gpt-oss", "gpt-oss 20B with expert parallelism", _EP, job=_GPT_OSS),
        planted("float8", *float8),
        planted("float32", float32),
    ]


def _train(machine: Machine, ranks: int, folder: Path) -> tuple[str, ...]:
    job = (f"--job.device={machine.device}", f"--job.dump_folder={folder}", "--training.dataset=synthetic")
    return "torchtitan", "train", f"--ranks={ranks}", *job, "--metrics.log_freq=1"


def _resume(machine: Machine, scratch: Path) -> Check:
    words = _train(machine, machine.ranks(), scratch / "resume")
    words += ("--training.steps=4", "--training.local_batch_size=1", "--training.seq_len=256", _EAGER)
    words += ("--checkpoint.enable", "--checkpoint.interval=2", "--checkpoint.async_mode=async")
    commands = Command(words), Command((*words, "--checkpoint.load_step=2"), says="Resuming from")
    return Check("resume", f"A job trains, saves and resumes, on {machine.ranks()} ranks", commands, needs=PROBE)


def _speed(machine: Machine, scratch: Path) -> Check:
    words = (*_train(machine, machine.gpus, scratch / "speed"), *_SHAPE_G, "--training.steps=12", _COMPILED)
    words += (f"--training.local_batch_size={machine.micro_batch}", "--activation_checkpoint.mode=none")
    words += ("--checkpoint.enable=false",)
    return Check("speed", f"Shape G under FSDP, on {machine.gpus} GPUs", (Command(words),), needs=PROBE)


def _tests() -> list[Check]:
    """Makes the checks that run the CUDA tests, in parts that each fit their time."""
    # Collecting the other files would need every package of the `dev` extra.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text()]
    words = ("pytest", "--all", "-m", "cuda", "-v", "--tb=short", *(str(file.relative_to(ROOT)) for file in files))
    parts = {
        "kernels": "not test_cuda.py",
        "jobs": "test_cuda.py and not compile and not save_mode",
        "compiled": "test_cuda.py and compile",
        "saves": "test_cuda.py and save_mode",
    }
    return [
        Check(f"tests-{name}", f"The CUDA tests, on one GPU: {name}", (Command((*words, "-k", selection)),))
        for name, selection in parts.items()
    ]
