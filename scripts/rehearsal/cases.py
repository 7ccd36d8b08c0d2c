"""What is rehearsed. A case is one row: a shipped file, what is changed in it, and what must be seen."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

CONFIGS = Path(__file__).parents[2] / "train_configs"
STEPS = 3

Settings = dict[str, Any]


class Fused(NamedTuple):
    """The collectives that async tensor parallelism overlaps, in one block and one microbatch."""

    forward_gathers: float = 0
    forward_scatters: float = 0
    backward_gathers: float = 0
    backward_scatters: float = 0


@dataclass(frozen=True)
class Case:
    name: str
    file: str
    ranks: int
    settings: Settings = field(default_factory=dict)
    attention: str = "cudnn"
    fused: Fused = field(default_factory=Fused)
    gathers_in: str = "bfloat16"  # how the dtype of the fused gathers begins
    may_wait_in: tuple[str, ...] = ()  # parts of the paths of files that have to wait for the device in a step
    may_expose: tuple[str, ...] = ()  # kinds of collective, or parts of their paths, that nothing need overlap
    may_build: int = 0  # kernels or graphs, after the first step
    command: Literal["train", "eval", "generate"] = "train"
    before: Settings | None = None  # of a job on one rank that first writes the checkpoint which this one reads
    teacher: Settings | None = None  # of the model, with initial weights, that this job distils from
    layers: int = 2
    is_shipped: bool = False  # its settings change only the data, and leave how a step is computed as the file has it

    @property
    def unless_set(self) -> Settings:
        """The defaults of this case. One that is about something else runs eagerly, in a tenth of the time."""
        return {} if self.is_shipped else {"compile.enable": False}

    @property
    def is_default(self) -> bool:
        return self.is_shipped or self.settings.get("compile.enable") == "auto"


def _in(section: str, **values: Any) -> Settings:
    return {f"{section}.{name}": value for name, value in values.items()}


def _saving(mode: str) -> Settings:
    return _in("checkpoint", enable=True, async_mode=mode, enable_first_step_checkpoint=True)


def _pipeline(degree: int, schedule: str) -> Settings:
    layout = _in("parallelism", pipeline_parallel_degree=degree, pipeline_parallel_schedule=schedule)
    return layout | {"training.local_batch_size": 8}


def _recipe(*sources: str) -> Settings:
    """A staged recipe names its sources, and counts in tokens."""
    made_up = [{"name": name, "dataset": "synthetic"} for name in sources]
    return VALIDATED | _in("training", dataset=None, total_tokens=None) | {"data.sources": made_up}


# Data, tokenizers and first weights would have to be downloaded. Few cases save, since a save writes every byte.
EVERY_CASE = {
    "job.device": "cuda",
    "model.tokenizer_path": None,
    "training.dataset": "synthetic",
    "training.steps": STEPS,
    "metrics.log_freq": 1000,
    "debug.seed": 0,
} | _in("checkpoint", enable=False, initial_load_path=None)

DEFAULT = {"compile.enable": "auto"}
COMPILED = {"compile.enable": True}
MASKED = {"data.document_masking": True}
VALIDATED = _in("validation", enable=True, dataset="synthetic", steps=1, freq=STEPS, local_batch_size=1)
RUNG = VALIDATED | {"training.tokens_per_parameter": None}
LONG = {"parallelism.context_parallel_degree": 4, "training.seq_len": 32768, "training.global_batch_size": 4}
RING = {"parallelism.context_parallel_rotate_method": "alltoall"}
ASYNC_TP = COMPILED | {"parallelism.enable_async_tensor_parallel": True}
BY_OP = _in("activation_checkpoint", mode="selective", selective_ac_option="op")
FULL = {"activation_checkpoint.mode": "full"}
KEEP_ALL = {"activation_checkpoint.mode": "none"}
ROWWISE = {"model.converters": ["float8"], "quantize.linear.float8.recipe_name": "rowwise"}
IN_BACKWARD = {"optimizer.early_step_in_backward": True}
OFFLOAD = {"training.enable_cpu_offload": True}
MOMENTS_AWAY = {"optimizer.groups": [{"match": "layers", "offload_state": True}]}
ONE_SAVE = {"checkpoint.enable": True, "checkpoint.last_save_in_hf": False, "training.steps": 1}
RESUMED = ONE_SAVE | {"training.steps": 1 + STEPS, "checkpoint.last_save_in_hf": True}
GEMMA = _in("model", name="gemma3", flavor="12B", sliding_window_layers=[0], logit_softcap=30.0)
OPTIONS = _in("model", qk_norm="full", attention_bias=True)
SINKS = _in("model", attention_sinks=True, attention_gate=True, rope_fraction=0.25, value_embeddings=True)
FSDP_WAITS = ("torch/distributed/fsdp/", "torchtitan/optim/")
HOST_UPDATES = ("reduce-scatter",)  # the host waits for each gradient, to add it up or to update its weight
MUON_HOPS = ("torchtitan/optim/",)  # a first or last round takes several hops, and the experts have their own rounds
STATES = ("torchtitan/kernels/recurrence.py",)  # a rank's outputs need the states of the ranks before it
SPARSE_TP = _in("parallelism", tensor_parallel_degree=2, context_parallel_degree=2)
MUON = {"optimizer.name": "Muon"}
Z_LOSS = {"training.z_loss_weight": 1e-4}
STAGED = {"phases": [{"start_step": 2, "seq_len": 4096}], "training.ema_decay": 0.99} | MUON | Z_LOSS
# A step with layer statistics is logged, and a logged step waits for its figures.
LOGGING_WAITS = ("observe/metrics/meter.py", "optim/guard.py", "models/objective.py", "training/layer_stats.py")
CHATS = _in("training", dataset=None, dataset_path=str(Path(__file__).with_name("chats.jsonl")))
CHATS |= {"data.chat_template": "chatml"}
SNAPSHOTS = _in("fault_tolerance", enable=True, snapshot_interval=1)
ON_DISK = {"fault_tolerance.snapshot_folder": str(CONFIGS.with_name("outputs"))}
TASKS = VALIDATED | _in("validation", tasks=["sums"], task_include_path=str(Path(__file__).with_name("tasks")))
REPLICATED = {"parallelism.data_parallel_replicate_degree": 2}
BITWISE = {"training.bitwise": True}
AUDITED = {"fault_tolerance.audit_interval": STEPS}
DISTILLING = COMPILED | {"compile.components": ["loss"], "distillation.temperature": 2.0}
SHAPE_G = _in("model", dim=2048, n_heads=32, n_kv_heads=8, ffn_hidden_dim=8192, vocab_size=128256, n_layers=16)
SHAPE_G |= _in("training", seq_len=4096, local_batch_size=4, global_batch_size=4)

ONCE = Fused(2, 2, 2, 2)
# Backward runs the block's forward pass again, up to its last matmul.
RECOMPUTED = Fused(2, 2, 4, 3)

SHIPPED = [
    Case("1b", "llama3_1b", 1),
    Case("8b", "llama3_8b", 8, VALIDATED),
    Case("8b-float8", "llama3_8b_float8", 8),
    Case("70b", "llama3_70b", 64),
    Case("405b", "llama3_405b", 128, fused=RECOMPUTED, gathers_in="float8"),
    Case("405b-pipeline", "llama3_405b_pipeline", 512, VALIDATED, fused=RECOMPUTED, gathers_in="float8", layers=16),
    Case("recipe-1b", "recipe_1b", 8, _recipe("web", "wikipedia"), attention="flex", layers=16),
    Case("smollm2", "smollm2_135m", 8),
    Case("olmoe", "olmoe_1b_7b", 8, VALIDATED),
    Case("qwen3-30b", "qwen3_30b_a3b", 32),
    Case("deepseek-16b", "deepseek_v3_16b", 8, layers=3),
    Case("deepseek-671b", "deepseek_v3_671b", 512, layers=5),
    Case("qwen3.5-9b", "qwen3_5_9b", 8, VALIDATED, layers=4),
    Case("qwen3.5-35b", "qwen3_5_35b_a3b", 32, layers=4),
    Case("gpt-oss-20b", "gpt_oss_20b", 16, VALIDATED, attention="cudnn+flex"),
    Case("hybrid", "hybrid", 1, VALIDATED | {"validation.split": 0.0}, attention="flash", layers=3),
    Case("first-run", "first_run", 1, VALIDATED | {"validation.split": 0.0}, attention="flash"),
    Case("speedrun", "speedrun", 1, VALIDATED | {"training.total_tokens": None}),
    Case("sweep", "sweep", 1, VALIDATED | {"training.total_tokens": None}),
    Case("ladder-laptop", "ladder_laptop", 1, RUNG),
    Case("ladder-8gpu", "ladder_8gpu", 8, RUNG),
    Case("debug", "debug_model", 1),
    Case("debug-moe", "debug_moe", 1),
    Case("debug-recipe", "debug_recipe", 1, _recipe("text", "noise"), may_wait_in=LOGGING_WAITS),
]
CASES = [
    *(replace(case, is_shipped=True) for case in SHIPPED),
    Case("g", "llama3_8b", 1, SHAPE_G | DEFAULT),
    Case("g-compiled", "llama3_8b", 1, SHAPE_G | COMPILED | KEEP_ALL),
    Case("g-eager", "llama3_8b", 1, SHAPE_G | KEEP_ALL),
    Case("8b-eager", "llama3_8b", 8, BY_OP | VALIDATED),
    Case("70b-eager", "llama3_70b", 64, FULL | VALIDATED),
    Case("qwen3-30b-eager", "qwen3_30b_a3b", 32, BY_OP | VALIDATED | {"parallelism.fsdp_keep_unsharded": "none"}),
    Case("deepseek-671b-eager", "deepseek_v3_671b", 512, layers=5),
    Case("qwen3-30b-by-op", "qwen3_30b_a3b", 32, DEFAULT | BY_OP),
    Case("smollm2-tasks-snapshots", "smollm2_135m", 8, DEFAULT | TASKS | SNAPSHOTS),
    Case("deepseek-16b-tasks", "deepseek_v3_16b", 8, TASKS),
    Case("smollm2-snapshots-on-disk", "smollm2_135m", 16, SNAPSHOTS | ON_DISK),
    Case("qwen3-30b-tp-cp-compiled", "qwen3_30b_a3b", 32, SPARSE_TP | COMPILED | BY_OP),
    Case("olmoe-tp-alone", "olmoe_1b_7b", 8, SPARSE_TP | {"parallelism.expert_parallel_degree": 1}),
    Case("deepseek-16b-pipeline", "deepseek_v3_16b", 32, _pipeline(2, "Interleaved1F1B"), layers=8),
    Case("8b-compiled", "llama3_8b", 64, COMPILED | BY_OP),
    Case("8b-masked", "llama3_8b", 64, MASKED, attention="flex"),
    Case("8b-chat", "llama3_8b", 64, CHATS, attention="flex", may_wait_in=("torchtitan/kernels/loss.py",)),
    Case("olmoe-chat", "olmoe_1b_7b", 8, CHATS, attention="flex", may_wait_in=("torchtitan/kernels/loss.py",)),
    Case("8b-cp", "llama3_8b", 16, LONG | VALIDATED),
    Case("8b-cp-masked", "llama3_8b", 16, LONG | RING | MASKED | COMPILED, attention="flex"),
    Case("8b-cp-masked-eager", "llama3_8b", 16, LONG | MASKED, attention="flex"),
    Case("8b-deterministic", "llama3_8b", 16, LONG | RING | {"debug.deterministic": True}, attention="flash"),
    Case("8b-bitwise", "llama3_8b", 64, BITWISE | DEFAULT | REPLICATED | VALIDATED, attention="flash"),
    Case("8b-bitwise-uneven", "llama3_8b", 24, BITWISE | {"training.global_batch_size": 64}, attention="flash"),
    Case("smollm2-bitwise-pipeline", "smollm2_135m", 8, BITWISE | _pipeline(2, "1F1B"), attention="flash", layers=16),
    Case("olmoe-bitwise-tp-cp", "olmoe_1b_7b", 8, BITWISE | DEFAULT | SPARSE_TP, attention="flash"),
    Case("olmoe-bitwise-ep", "olmoe_1b_7b", 16, BITWISE | DEFAULT, attention="flash"),
    Case("8b-audit", "llama3_8b", 16, AUDITED | REPLICATED, attention="flash", may_wait_in=("training/audit",)),
    Case(
        "olmoe-frozen",
        "olmoe_1b_7b",
        16,
        DEFAULT | FULL | {"training.freeze": ["tok_embeddings", r"layers\.0\."]},
        layers=3,
    ),
    Case("olmoe-lora", "olmoe_1b_7b", 16, DEFAULT | {"lora.rank": 16, "lora.targets": ["."]}),
    Case("smollm2-distil", "smollm2_135m", 8, DISTILLING, teacher=_in("model", dim=1152, n_heads=18, n_layers=3)),
    Case("8b-dropout", "llama3_8b", 8, DEFAULT | FULL | {"model.dropout": 0.1}),
    Case("gemma3", "llama3_8b", 64, GEMMA | VALIDATED, attention="cudnn+flex"),
    Case("gemma3-cp-compiled", "llama3_8b", 16, GEMMA | LONG | COMPILED, attention="cudnn+flex"),
    Case("qwen3.5-9b-cp-masked", "qwen3_5_9b", 16, LONG | MASKED | BY_OP, "flex", may_expose=STATES, layers=4),
    Case("qwen3.5-35b-pipeline", "qwen3_5_35b_a3b", 64, _pipeline(2, "1F1B") | MUON, may_expose=MUON_HOPS, layers=8),
    Case("8b-sinks", "llama3_8b", 64, SINKS | BY_OP | TASKS),
    Case("8b-sinks-flash", "llama3_8b", 64, SINKS | BITWISE | DEFAULT, attention="flash"),
    Case("8b-sinks-masked", "llama3_8b", 64, SINKS | MASKED | BY_OP, attention="flex"),
    Case("8b-sinks-cp-masked", "llama3_8b", 16, SINKS | LONG | RING | MASKED | COMPILED | BY_OP, attention="flex"),
    Case("70b-sinks-async-tp", "llama3_70b", 256, SINKS | ASYNC_TP | KEEP_ALL, fused=ONCE),
    Case("70b-options-async-tp", "llama3_70b", 256, OPTIONS | ASYNC_TP | KEEP_ALL, fused=ONCE),
    Case("70b-compiled", "llama3_70b", 256, COMPILED | FULL),
    Case("8b-hsdp", "llama3_8b", 64, REPLICATED | IN_BACKWARD),
    Case("8b-1f1b", "llama3_8b", 32, _pipeline(4, "1F1B") | VALIDATED, layers=8),
    Case("smollm2-zero-bubble", "smollm2_135m", 8, _pipeline(2, "ZBVZeroBubble") | VALIDATED, layers=16),
    Case("smollm2-tied-pipeline", "smollm2_135m", 8, _pipeline(4, "1F1B") | VALIDATED, layers=16),
    Case("70b-async-tp", "llama3_70b", 256, ASYNC_TP | BY_OP, fused=Fused(2, 2, 4, 2)),
    Case("70b-rowwise", "llama3_70b", 256, ASYNC_TP | ROWWISE | KEEP_ALL, fused=ONCE, gathers_in="float8"),
    Case("8b-offload", "llama3_8b", 64, OFFLOAD, may_wait_in=FSDP_WAITS),
    Case(
        "8b-offload-in-backward",
        "llama3_8b",
        64,
        OFFLOAD | IN_BACKWARD,
        may_wait_in=FSDP_WAITS,
        may_expose=HOST_UPDATES,
    ),
    Case("8b-offload-moments", "llama3_8b", 64, MOMENTS_AWAY, may_wait_in=("torchtitan/optim/optimizer.py",)),
    Case("debug-muon", "debug_model", 1, MUON),
    Case(
        "8b-muon", "llama3_8b", 512, MUON | _saving("async") | {"training.global_batch_size": 512}, may_expose=MUON_HOPS
    ),
    Case(
        "8b-muon-hsdp-tp",
        "llama3_8b",
        16,
        MUON | Z_LOSS | REPLICATED | {"parallelism.tensor_parallel_degree": 2},
        may_expose=MUON_HOPS,
    ),
    Case("8b-muon-offload", "llama3_8b", 8, MUON | OFFLOAD, may_wait_in=FSDP_WAITS, may_expose=HOST_UPDATES),
    Case("qwen3-30b-muon", "qwen3_30b_a3b", 32, MUON, may_expose=MUON_HOPS),
    Case(
        "8b-staged", "llama3_8b", 16, STAGED | _pipeline(2, "1F1B"), may_build=3, layers=4
    ),  # cuDNN's, for the new length
    Case("8b-layer-stats", "llama3_8b", 16, MUON | {"metrics.layer_stats_freq": 1}, may_wait_in=LOGGING_WAITS),
    Case("8b-save", "llama3_8b", 64, _saving("disabled")),
    Case("8b-save-async", "llama3_8b", 64, _saving("async")),
    Case("8b-save-pinned", "llama3_8b", 64, _saving("async_with_pinned_mem")),
    Case("8b-snapshots", "llama3_8b", 64, SNAPSHOTS | MUON | {"training.ema_decay": 0.99}),
    Case("olmoe-snapshots", "olmoe_1b_7b", 8, SNAPSHOTS),
    Case("smollm2-resume", "smollm2_135m", 1, RESUMED, before=ONE_SAVE),
    Case("smollm2-eval", "smollm2_135m", 2, VALIDATED, command="eval", before=ONE_SAVE),
    Case("smollm2-generate", "smollm2_135m", 1, attention="efficient+flash", command="generate", before=ONE_SAVE),
    Case(
        "mistral-generate",
        "debug_model",
        1,
        {"model.name": "mistral", "model.sliding_window": 4},
        attention="efficient+flash",
        command="generate",
        before=ONE_SAVE,
    ),
    Case("sinks-generate", "debug_model", 1, SINKS, "efficient+flash", command="generate", before=ONE_SAVE | SINKS),
    Case(
        "smollm2-generate-tp",
        "smollm2_135m",
        3,
        {"parallelism.tensor_parallel_degree": 3, "training.seq_len": 2046},
        attention="efficient+flash",
        command="generate",
        before=ONE_SAVE,
    ),
]
