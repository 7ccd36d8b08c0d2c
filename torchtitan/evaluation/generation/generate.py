"""Continues prompts with a checkpoint's model, on one rank or split by tensor parallelism."""

import re
import time
from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh

from torchtitan.checkpoint.interop.hints import all_stop_ids, hints_for
from torchtitan.checkpoint.loading import Opened
from torchtitan.checkpoint.open import ResolvedModel, open_any, resolve_model
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.generation.chat import chat_prompts
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.generation_config import resolve_sampling
from torchtitan.evaluation.generation.kernels import for_decoding
from torchtitan.evaluation.generation.request import GenerationRequest
from torchtitan.evaluation.loading import load_weights
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.layout.degrees import Layout, check_tensor_parallel
from torchtitan.log import logger
from torchtitan.models.build import allocate, build_module, saved_buffers
from torchtitan.models.families import family_of
from torchtitan.parallel.parts import child
from torchtitan.parallel.plugin_check import check_module, suits_the_cache
from torchtitan.parallel.tensor import apply_tensor_parallel, compute_on_local_weights
from torchtitan.runtime.device import compute_dtype
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.seeds import set_determinism
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.incremental import Echo, continuation
from torchtitan.tokenizer.prompts import encode_prompt
from torchtitan.tokenizer.token_names import TokenNames


@dataclass(frozen=True)
class GeneratedSample:
    prompt: str
    prompt_tokens: int
    text: str  # of the new tokens, without a stop token
    token_ids: list[int]  # the new ones, with it
    stopped: bool


@dataclass(frozen=True)
class Generated:
    samples: list[GeneratedSample]
    seconds: float


def generate(world: World, config: Config, request: GenerationRequest) -> Generated:
    """All ranks form one tensor-parallel group. They compute the same logits, and so choose the same tokens."""
    opened = open_any(request.checkpoint, config, world)
    with world.raise_on_all_ranks():
        resolved = resolve_model(config, opened)
        if (tokenizer := resolved.tokenizer) is None:
            raise InputError(f"{opened.name} has no tokenizer that fits its model. Name one as --model.tokenizer_path.")
        if request.chat:
            prompts, ends = chat_prompts(request, tokenizer, config.data.chat_date)
        else:
            prompts, ends = [encode_prompt(prompt, tokenizer) for prompt in request.prompts], set()
        longest = max(map(len, prompts)) + request.max_new_tokens - 1
        resolved.shape.check_length(longest, "The prompt with --max-new-tokens")
        stop = _stop_tokens(request, tokenizer) | ends
        sampling = resolve_sampling(request, hints_for(opened.state, tokenizer).get("generation", {}), opened.name)
    if not request.ignore_eos:
        stop |= set(all_stop_ids(hints_for(opened.state, tokenizer), tokenizer))
    if longest > (known := opened.state.hints.get("context_length", longest)):
        logger.warning(f"The text may reach {longest:,} tokens, and the model was made for {known:,}.")

    sampling = world.broadcast(sampling)  # under torchrun, each rank chose a seed of its own
    decoder = load_generator(world, resolved, opened)
    echo = Echo(tokenizer, prompts[0]) if request.echo and world.rank == 0 else None
    if echo:
        echo.write(request.prompts[0] + "\n\n" * request.chat)
    made: list[list[int]] = [[] for _ in prompts]
    start = time.perf_counter()
    for tokens in decoder.stream(prompts, request.max_new_tokens, sampling, stop, request.cache):
        for row, token in tokens.items():
            made[row].append(token)
        if echo and 0 in tokens and tokens[0] not in stop:
            echo.add(tokens[0])
    seconds = time.perf_counter() - start
    if echo:
        echo.finish()
    samples = [
        GeneratedSample(text, len(ids), continuation(tokenizer, ids, new[: -1 if ended else None]), new, ended)
        for text, ids, new in zip(request.prompts, prompts, made, strict=True)
        for ended in [bool(new) and new[-1] in stop]
    ]
    return Generated(samples, seconds)


def load_generator(
    world: World, resolved: ResolvedModel, opened: Opened, tp: DeviceMesh | None = None
) -> TextGenerator:
    """Unlike the trainer's, its weights are held in the dtype that they compute in, and nothing is gathered.

    `tp` are the ranks that share one copy of the model; by default, all.
    """
    config, shape, tokenizer = resolved
    plan, cost = family_of(shape).plan, family_of(shape).cost(shape)
    set_determinism(config.debug)
    dtype = compute_dtype(config.training.mixed_precision_param, world.device)
    degree = world.size if tp is None else tp.size()
    with world.raise_on_all_ranks():
        check_tensor_parallel(config.parallelism, cost)
        check_module(shape, Layout(tp=degree), config.parallelism, world.device)
        can_cache = suits_the_cache(shape, world.device)
        work = Workload(
            dtype, shape.head_dim, value_dim=cost.value_dim, sliding_window=cost.has_windows, varying_length=True
        )
        kernels = choose_kernels(world.device, config.model.attention, config.debug.reference_kernels, work)
    model = build_module(shape, for_decoding(kernels), seed=opened.state.settings.get("debug.seed") or 0).eval()
    for weight in model.parameters():  # the buffers keep their dtype, as in training
        weight.data = weight.data.to(dtype)
    embedding, head = child(model, plan.embedding), child(model, plan.head)
    tied = embedding.weight is head.weight
    if degree > 1:
        mesh = Meshes(Layout(tp=degree), world.device.type).tp if tp is None else tp
        apply_tensor_parallel(model, plan, mesh, config.parallelism)
        compute_on_local_weights(model, plan)
    allocate(model, world.device)
    if tied:
        head.weight = embedding.weight
    load_weights(dict(model.named_parameters()), list(saved_buffers(model).items()), opened, world)
    vocab_size = min(tokenizer.vocab_size, shape.vocab_size) if tokenizer else shape.vocab_size
    return TextGenerator(model, plan, vocab_size, degree, can_cache)


def _stop_tokens(request: GenerationRequest, tokenizer: Tokenizer) -> set[int]:
    """A number is an id. A token whose text is a number has a flag of its own."""
    ids = {token for token in request.stop_tokens if re.fullmatch("[0-9]{1,19}", token)}
    stop = {int(token) for token in ids}
    texts = [("--stop-token", token) for token in request.stop_tokens if token not in ids]
    texts += [("--stop-token-text", text) for text in request.stop_texts]
    if max(stop, default=0) >= tokenizer.vocab_size:
        raise InputError(
            f"--stop-token {max(stop)} should be the text of one token, or an id below {tokenizer.vocab_size}. "
            "For a token whose text is a number, use --stop-token-text."
        )
    names = TokenNames(tokenizer)
    for flag, text in texts:
        if not (text and (found := names.ids_of(text))):
            by_id = f", or an id below {tokenizer.vocab_size}" * (flag == "--stop-token")
            raise InputError(f"{flag} {shown(text)} should be the text of one token{by_id}.")
        stop.update(found)
    return stop
