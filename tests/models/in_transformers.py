"""Small random models that `transformers` makes and trains, as the outside judge of each family."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint.foreign_models import SCALED, SIZELESS
from tests.helpers import TINY, flags
from torchtitan.checkpoint.interop.hf_config import read_storage
from torchtitan.checkpoint.interop.hf_layout import read_ours
from torchtitan.checkpoint.interop.hf_names import hf_tensors
from torchtitan.checkpoint.interop.huggingface import open_huggingface
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.config.loading import load_config
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import allocate, build_module
from torchtitan.models.families import describe
from torchtitan.models.resolve import shape_from
from torchtitan.training.resume import resume_job
from torchtitan.training.start import find_start
from torchtitan.verify.comparison import Trace, TracedShard, compare
from torchtitan.verify.routing import Routes, RoutingTrace
from torchtitan.verify.trace import trace_job

transformers = pytest.importorskip("transformers")

STEPS, BATCH, LENGTH, LR, WINDOW = 6, 4, 48, 3e-4, 7
SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "intermediate_size": 40,
    "vocab_size": 101,
    "max_position_embeddings": 128,
    "pad_token_id": None,  # its row of the embedding would get no gradient
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 200.0, "factor": 3.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
# Key and value heads differ in number and size, so that a wrong grouping shows. A sample spans two chunks.
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 60, "linear_value_head_dim": 21}
GATED = DELTA | {"head_dim": 12, "attention_bias": True, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}}
GATED["rms_norm_eps"] = 1e-3
SHARED_EXPERT = {"num_experts": 8, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 14}
# Each family with as many of its fields as can be set at once.
MODELS = {
    "gemma3_text": {
        "sliding_window": WINDOW,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 6,
        "final_logit_softcapping": 2.5,
        "attn_logit_softcapping": 1.0,
        "attention_bias": True,
        "rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 30.0}},
    },
    "olmo2": {"attention_bias": True, "rope_parameters": SCALED},
    "olmo3": {
        "sliding_window": WINDOW,
        "attention_bias": True,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 30.0}},
    },
    "mistral": {"sliding_window": WINDOW, "rope_parameters": LINEAR},
    "qwen2": WINDOWED | {"max_window_layers": 1, "rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3": WINDOWED | {"max_window_layers": 3, "attention_bias": True},
    "smollm3": WINDOWED | {"no_rope_layers": [1, 0, 1, 0]},
    "qwen3_5_text": GATED | {"full_attention_interval": 3, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True},
    "olmo_hybrid": DELTA | {"rope_parameters": {"rope_theta": None}, "attention_bias": True, "rms_norm_eps": 1e-3},
}
_TOP_3 = {"num_experts_per_tok": 3}
SPARSE_MODELS = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "olmoe": _TOP_3 | {"num_experts": 8, "head_dim": 6, "clip_qkv": 1.2, "attention_bias": True},
    "qwen3_moe": _TOP_3
    | WINDOWED
    | {"num_experts": 8, "moe_intermediate_size": 12, "mlp_only_layers": [1], "norm_topk_prob": True},
    "deepseek_v3": _TOP_3
    | {"n_routed_experts": 8, "moe_intermediate_size": 12, "n_shared_experts": 2, "first_k_dense_replace": 1}
    | {"n_group": 4, "topk_group": 2, "num_key_value_heads": 4, "head_dim": 4, "attention_bias": True}
    | {"q_lora_rank": 14, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
    | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.5}, "rms_norm_eps": 1e-3},
    # The limit is low enough to clamp many values.
    "gpt_oss": _TOP_3
    | {"num_local_experts": 8, "sliding_window": WINDOW, "rope_parameters": YARN | {"truncate": False}}
    | {"swiglu_limit": 1.1, "swiglu_alpha": 1.3},
    "qwen3_5_moe_text": _TOP_3 | GATED | SHARED_EXPERT,
    "qwen3_next": _TOP_3 | GATED | SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "glm4_moe": _TOP_3
    | {"n_routed_experts": 8, "moe_intermediate_size": 12, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
    | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True, "rope_parameters": YARN},
}


def make(folder, model_type, **fields):
    torch.manual_seed(3)
    settings = transformers.AutoConfig.for_model(model_type, **copy_of(SIZES | fields))
    model = randomize(transformers.AutoModelForCausalLM.from_config(settings), model_type)
    model.save_pretrained(folder)
    return model


def randomize(model, model_type):
    """Attention is sharp, so that a wrong rotation or mask shows, and no norm or bias has its default."""
    for name, weight in model.named_parameters():
        is_centred = model_type.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
        gain = float("norm" in name and not is_centred)
        torch.nn.init.normal_(weight, gain, std=0.2 if "q_proj" in name or "k_proj" in name else 0.15)
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=1.0)
        elif name.endswith("A_log"):  # a slow decay, since at the usual one a state that is lost does not show
            torch.nn.init.normal_(weight, mean=-3.0, std=0.3)
        elif "conv1d" in name:  # with wide heads, it keeps q · k from 0, where the output norm magnifies rounding
            torch.nn.init.normal_(weight, std=3.0)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(buffer, std=0.1)
    return model.eval()


def copy_of(fields):
    """transformers writes into the dicts that it is given."""
    return {name: copy_of(value) if isinstance(value, dict) else value for name, value in fields.items()}


def reload(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def ours(folder, attention="auto", reference=False):
    state, source = open_huggingface(folder)
    shape, cpu = shape_from(state.sizes), torch.device("cpu")
    model = build_module(shape, choose_kernels(cpu, attention, reference, Workload(sliding_window=True)))
    allocate(model, cpu)
    source.read({name: TensorShard.of(weight) for name, weight in model.named_parameters()})
    source.read({name: TensorShard.of(buffer) for name, buffer in model.named_buffers() if name in source.shapes})
    return model.eval()


def text_generator(folder):
    return TextGenerator(ours(folder), describe(shape_from(open_huggingface(folder)[0].sizes)), 101)


def training_job(home, **layout):
    """The model in `home`, on its tokens, with the optimizer of `their_trace`."""
    data = {"dataset": None, "data": home / "tokens.npy", "data__shuffle": False, "batch": BATCH, "seq_len": LENGTH}
    constant = {"lr": LR, "lr_scheduler__warmup_steps": 0, "lr_scheduler__min_lr_factor": 1}
    return load_config(flags(SIZELESS, **data | constant | layout, checkpoint__initial_load_path=home / "model"))


def our_traces(world, configs, routings=None):
    jobs = (resume_job(config, find_start(config, world), world)[0] for config in configs)
    return [trace_job(job, routing=routings and routings[index]) for index, job in enumerate(jobs)]


def compare_on(ranks, references, configs):
    """Takes few jobs to a launch of many ranks, since each leaves its process groups behind, whose threads poll."""
    results, size = [], max(1, 16 // ranks)
    for start in range(0, len(configs), size):
        expected = references[start : start + size]
        by_rank = run_ranks(
            ranks, "cpu", our_traces, configs[start : start + size], [each.routing for each in expected]
        )
        results += map(compare, expected, zip(*by_rank, strict=True))
    return results


def adamw(model):
    """Gated DeltaNet's rates have no weight decay."""
    groups = [
        {"params": weight, "weight_decay": 0.0 if name.endswith(("A_log", "dt_bias")) else 0.1}
        for name, weight in model.named_parameters()
    ]
    return [torch.optim.AdamW(groups, LR, betas=(0.9, 0.95))]


def as_ours(tensor, theirs, shape):
    def read(box):
        return tensor[tuple(slice(axis.start, axis.stop) for axis in box)]

    box = tuple(map(range, shape))
    if theirs.stacked:
        return torch.stack([read_ours(read, theirs, box[1:], expert) for expert in box[0]])
    return read_ours(read, theirs, box)


def their_trace(home, optimizers_of=adamw, z_loss_weight=0.0, samples=BATCH, losses_of=None):
    """Six steps of a plain loop, with each tensor under our name and in our order of channels.

    `losses_of(model, batch, record)` may return the cross-entropy and another objective.
    """
    model, shape = reload(home / "model"), shape_from(open_huggingface(home / "model")[0].sizes)
    windows = torch.randint(101, (STEPS, samples, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    np.save(home / "tokens.npy", windows.flatten().numpy())

    storage = read_storage(home / "model" / "config.json")
    places = hf_tensors(shape.spec, storage.architecture, model.state_dict(), storage.latent_pairs_halves)

    def each(tensor_of):
        shards = {}
        for name, spec in shape.spec.tensors().items():
            (theirs,) = places[name]
            tensor = as_ours(tensor_of(model.get_parameter(theirs.name)).detach(), theirs, spec.shape)
            shards[name] = TracedShard(tuple(map(range, tensor.shape)), tensor.numpy().copy())
        return shards

    optimizers = optimizers_of(model)
    routing = RoutingTrace(losses=[0.0, 0.0] * STEPS) if shape.spec.routers else None
    record, before = (
        Trace([], [], {}, routing=routing),
        {weight: weight.detach().clone() for weight in model.parameters()},
    )

    def note_choices(layer, gate, inputs, outputs):
        """With no margins, every choice that differs counts as a near tie. A test bounds their number."""
        for routes, choices in zip(routing.steps[-1], outputs[2].view(samples, LENGTH, -1), strict=True):
            routes.layers[layer] = F.pad(choices, (0, 1)).numpy()

    for layer in shape.spec.routers:
        mlp = model.model.layers[layer].mlp
        (mlp.gate if hasattr(mlp, "gate") else mlp.router).register_forward_hook(functools.partial(note_choices, layer))
    for batch in windows:
        if routing:
            routing.steps.append([Routes(labels.numpy(), {}) for labels in batch[:, 1:]])
        if losses_of:
            loss, objective = losses_of(model, batch, record)
        else:
            logits = model(batch[:, :-1]).logits.flatten(0, 1)
            loss = F.cross_entropy(logits, batch[:, 1:].flatten())
            objective = loss + z_loss_weight * logits.logsumexp(1).square().mean()
        objective.backward()
        if not record.losses:
            record.gradients.update(each(lambda weight: weight.grad))
        record.losses.append(loss.item())
        record.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), TINY["training.max_norm"]).item())
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    record.updates.update(each(lambda weight: weight - before[weight]))
    record.rounding.update(dict.fromkeys(record.updates, STEPS * 2e-7))
    assert shape.parameter_count == sum(weight.numel() for weight in before)
    return record


def greedy(model, prompt, count):
    """Without a cache, so that only the model's own mask counts."""
    tokens = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()


TOKENS = torch.randint(101, (2, 40), generator=torch.Generator().manual_seed(0))


def assert_same_logits(model, theirs):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS), theirs(TOKENS, use_cache=False).logits, rtol=0, atol=5e-5)
