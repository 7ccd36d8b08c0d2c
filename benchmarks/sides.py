"""The shapes, and the training loops that are timed on them, each in a process of its own."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from torchtitan.checkpoint.interop.hf_config import architecture_for, to_document
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.log import logger
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.runtime.device import keep_freed_memory, memory_use, synchronize
from torchtitan.runtime.machine import thread_count

Step = Callable[[], torch.Tensor]  # returns the loss


@dataclass(frozen=True)
class Shape:
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq_len: int
    batch: int
    device: str = "cpu"
    dtype: str = "float32"
    family: str = "llama3"
    experts: int = 0  # each as wide as `ffn`
    top_k: int = 1
    micro_batch: int | None = None  # the sequences of each accumulation step, if the whole batch does not fit
    recurrent: tuple[int, int, int] | None = None  # Gated DeltaNet's key heads, value heads, and channels of each
    only_recurrent: bool = False  # otherwise the family says which layers have attention

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_len

    def flops(self, causal_share: float) -> float:
        """The FLOPs of one step, forward and backward. A window leaves a causal mask only its first rows to save."""
        cost = describe(resolve_shape(self.config().model)).cost
        saved = 0.0
        for layer in cost.layers:
            scores = layer.flops(self.seq_len) - layer.flops(0)
            saved += (1 - causal_share) * scores * layer.mixer.attended(self.seq_len) / self.seq_len
        return self.tokens * (cost.flops_per_token(self.seq_len) - saved)

    def open(self, side: str) -> contextlib.AbstractContextManager[Step]:
        """A subclass may time other loops than plain pretraining."""
        return open_side(side, self)

    def config(self, *flags: str) -> Config:
        values = {
            "job.device": self.device,
            "model.name": self.family,
            "model.dim": self.dim,
            "model.n_layers": self.layers,
            "model.n_heads": self.heads,
            "model.n_kv_heads": self.kv_heads,
            "model.ffn_hidden_dim": self.ffn,
            "model.vocab_size": self.vocab,
            "training.dataset": "synthetic",
            "training.seq_len": self.seq_len,
            "training.local_batch_size": self.micro_batch or self.batch,
            "training.global_batch_size": self.batch if self.micro_batch else -1,
            "training.mixed_precision_param": self.dtype,
            "activation_checkpoint.mode": "auto",
            "debug.seed": 0,
        }
        if self.family != "llama3":  # so that every family has the same sizes
            values |= {"model.head_dim": self.dim // self.heads, "model.tie_embeddings": False}
        if self.experts:
            values |= {"model.moe.n_experts": self.experts, "model.moe.top_k": self.top_k}
        if self.recurrent:
            names = "model.linear_key_heads", "model.linear_value_heads", "model.linear_key_dim"
            values |= dict(zip(names, self.recurrent, strict=True))
        if self.only_recurrent:
            values["model.linear_attention_layers"] = list(range(self.layers))
        return load_config([*(f"--{name}={value}" for name, value in values.items()), *flags])


SHAPES = {
    "S": Shape(256, 8, 16, 16, 768, 2256, 512, 8),
    "V": Shape(256, 4, 8, 4, 768, 49152, 512, 4),
    "M": Shape(576, 30, 9, 3, 1536, 49152, 512, 2),  # the sizes of SmolLM2-135M, untied
    "E": Shape(256, 4, 8, 4, 192, 2256, 512, 8, family="qwen3", experts=32, top_k=4),
    "D": Shape(384, 6, 6, 2, 1024, 16384, 1024, 2),
    "X": Shape(384, 4, 6, 2, 256, 8192, 512, 4, family="qwen3", experts=16, top_k=2),
    "O": Shape(384, 4, 6, 2, 256, 8192, 512, 4, family="gpt_oss", experts=16, top_k=2),  # X's sizes
    "H": Shape(256, 8, 4, 2, 768, 2256, 1024, 4, family="qwen3_5", recurrent=(4, 8, 32)),
    "R": Shape(256, 4, 4, 2, 768, 2256, 1024, 4, family="qwen3_5", recurrent=(4, 8, 32), only_recurrent=True),
    "G": Shape(2048, 16, 32, 8, 8192, 128256, 4096, 4, "cuda", "bfloat16"),
}
BASELINES = ("transformers", "transformers-compiled")
OTHER_DTYPES = {f"torchtitan-{name}": (f"--training.mixed_precision_param={name}",) for name in ("float32", "bfloat16")}
OURS: dict[str, tuple[str, ...]] = {
    "torchtitan": (),
    **OTHER_DTYPES,
    "torchtitan-eager": ("--compile.enable=false",),
    "torchtitan-compiled": ("--compile.enable",),
    "torchtitan-float8": ("--compile.enable", "--model.converters=float8"),
    "torchtitan-reference": ("--debug.reference_kernels",),
}
SIDES = (*OURS, *BASELINES)


def allocate_as_in_training(config: Config) -> None:
    from torchtitan.kernels.arena import use_arena

    if not config.debug.reference_kernels:
        keep_freed_memory()
        if config.job.device == "cpu":
            use_arena()


@contextlib.contextmanager
def our_step(config: Config) -> Iterator[Step]:
    from torchtitan.runtime.world import join_world
    from torchtitan.training.recovery import begin_job

    with join_world(config.job.device, config.comm) as world:
        job = begin_job(config, world, None).job
        allocate_as_in_training(config)
        chosen = job.recipe.config
        mode, recompute = "compiled" if chosen.compile.is_on else "eager", chosen.activation_checkpoint.mode
        logger.info(f"The job is {mode}, with activation_checkpoint.mode = {recompute!r} and {job.kernels}.")
        yield lambda: job.step(job.feed.next()).loss


def their_model(shape: Shape) -> Any:
    """Builds the `transformers` model as its user would tune it. Weights are float32 on both sides."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(thread_count(1))
    ours = resolve_shape(shape.config().model)
    assert isinstance(ours, DecoderShape)
    fields = to_document(ours, architecture_for(ours), shape.seq_len, {}) | {"dtype": "float32"}
    sizes = AutoConfig.for_model(**fields, use_cache=False, bos_token_id=None, eos_token_id=None)
    with torch.device(shape.device):
        grouped = {"experts_implementation": "grouped_mm"} if shape.experts else {}
        attention = "eager" if shape.family == "gpt_oss" else "sdpa"  # SDPA has no sinks
        return AutoModelForCausalLM.from_config(sizes, attn_implementation=attention, **grouped)


def _baseline(shape: Shape, compiled: bool) -> Step:
    model = their_model(shape)
    forward = torch.compile(model) if compiled else model
    return their_step(shape, model, lambda tokens: forward(input_ids=tokens, labels=tokens).loss)


def their_step(shape: Shape, model: Any, loss_of: Callable[[torch.Tensor], torch.Tensor]) -> Step:
    """Builds the tuned loop around a model, and a function from its tokens to the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def step() -> torch.Tensor:
        tokens = torch.randint(shape.vocab, (shape.batch, shape.seq_len), device=shape.device)
        parts = tokens.split(shape.micro_batch or shape.batch)
        for part in parts:
            with torch.autocast(shape.device, torch.bfloat16, enabled=shape.dtype == "bfloat16"):
                loss = loss_of(part)
            (loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def open_side(side: str, shape: Shape) -> contextlib.AbstractContextManager[Step]:
    if side in BASELINES:
        keep_freed_memory()  # a user gets the same from MALLOC_MMAP_MAX_=0 and a large MALLOC_TRIM_THRESHOLD_
        return contextlib.nullcontext(_baseline(shape, compiled=side == "transformers-compiled"))
    emulated = side == "torchtitan-float8" and shape.device == "cpu"
    return our_step(shape.config(*OURS[side], *(["--quantize.linear.float8.emulate"] if emulated else [])))


def _serve(side: str, shape: Shape, connection: Connection) -> None:
    device = torch.device(shape.device)
    with shape.open(side) as step:
        while steps := connection.recv():
            seconds = []
            for _ in range(steps):
                start = time.perf_counter()
                loss = step()
                synchronize(device)
                seconds.append(time.perf_counter() - start)
                assert loss.isfinite(), f"{side} has a loss of {loss}"
            connection.send((seconds, memory_use(device).active))


class Process:
    """Runs steps when it is asked to, so that sides take turns on an otherwise idle machine."""

    def __init__(self, side: str, shape: Shape) -> None:
        context: Any = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(side, shape, theirs))
        self._process.start()
        theirs.close()
        self.peak_memory = 0

    def run(self, steps: int) -> list[float]:
        """Returns each step's seconds. Raises EOFError or OSError if the process has died."""
        self._connection.send(steps)
        seconds, memory = self._connection.recv()
        self.peak_memory = max(self.peak_memory, memory)
        return seconds

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(0)
        self._process.join()
