import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import tiny
from torchtitan.config.schema import ModelConfig
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.loss import IGNORE
from torchtitan.kernels.pointwise import Pointwise
from torchtitan.models.decoder import Decoder
from torchtitan.models.families import describe
from torchtitan.models.init import Init, fill
from torchtitan.models.layers.attention import rotations
from torchtitan.models.resolve import resolve_shape

CPU = torch.device("cpu")
THEIR_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "layers": "model.layers",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "feed_forward": "mlp",
    **{f"w{letter}": f"{letter}_proj" for letter in "qkvo"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj", "norm": "model.norm", "output": "lm_head"},
}


def sharp_model(shape, kernels):
    """At its first weights attention is nearly uniform, and would hide a wrong rotation or mask."""
    model = Decoder(shape.spec, kernels)
    model.shape = shape
    for name, weight in model.named_parameters():
        fill(weight, name, Init(std=0.3, mean=float(weight.ndim == 1)), seed=1)
    return model


def in_transformers(model):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape, rope = model.shape, {"rope_type": "default"}
    if shape.rope_scaling == "llama3":
        rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope["original_max_position_embeddings"] = 8192
    config = LlamaConfig(
        hidden_size=shape.dim,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        head_dim=shape.head_dim,
        intermediate_size=shape.ffn_hidden_dim,
        vocab_size=shape.vocab_size,
        rms_norm_eps=shape.norm_eps,
        tie_word_embeddings=shape.tie_embeddings,
        max_position_embeddings=131072,
        rope_parameters={**rope, "rope_theta": shape.rope_theta},
    )
    theirs, state = LlamaForCausalLM(config), {}
    for name, weight in model.state_dict().items():
        if name.endswith(("wq.weight", "wk.weight")):  # they pair channel i with i + head_dim / 2
            weight = weight.unflatten(0, (-1, shape.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        state[".".join(THEIR_NAMES.get(part, part) for part in name.split("."))] = weight
    theirs.load_state_dict(state)
    return theirs


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    "changes",
    [{}, {"model__name": "llama2", "model__n_kv_heads": 4}, {"tied": True}, {"model__rope_scaling": "llama3"}],
    ids=str,
)
def test_logits_match_transformers(changes, reference):
    sizes = {"layers": 2, "model__n_heads": 4, "model__n_kv_heads": 2, "model__head_dim": 32}
    model = sharp_model(resolve_shape(tiny(**sizes | changes).model), choose_kernels(CPU, reference=reference))
    # Far enough apart for the scaled channels to turn.
    tokens, positions = torch.randint(101, (2, 40)), 8 * torch.arange(40).expand(2, -1)
    with torch.no_grad():
        theirs = in_transformers(model)(tokens, torch.ones_like(tokens), positions).logits
        torch.testing.assert_close(model(tokens, positions), theirs, rtol=0, atol=1e-3)
        assert (model(tokens, positions // 8) - theirs).abs().max() > 0.5


@pytest.mark.parametrize("attention", ["native", "sdpa", "reference"])
def test_each_packed_document_scores_as_it_does_alone(attention):
    shape, lengths = resolve_shape(tiny(layers=2).model), [1, 70, 5, 200, 24]
    masked = sharp_model(shape, choose_kernels(CPU, attention, work=Workload(document_masking=True)))
    plain = sharp_model(shape, choose_kernels(CPU, reference=True))
    tokens, labels = torch.randint(101, (2, 1, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    document = (positions == 0).cumsum(1) - 1
    for index in range(len(lengths)):
        mine = document == index
        packed = masked(tokens, positions, labels.where(mine, IGNORE))
        alone = plain(tokens[mine][None], None, labels[mine][None])
        torch.testing.assert_close(packed, alone)
        grads = (torch.autograd.grad(loss, list(m.parameters())) for loss, m in ((packed, masked), (alone, plain)))
        found, expected = (torch.cat([grad.flatten() for grad in each]) for each in grads)
        assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("name", "flavor", "sizes"),
    [
        ("llama3", "debugmodel", (256, 8, 16, 16, 768)),
        ("llama3", "8B", (4096, 32, 32, 8, 14336)),
        ("llama3", "70B", (8192, 80, 64, 8, 28672)),
        ("llama3", "405B", (16384, 126, 128, 8, 53248)),
        ("llama2", "debugmodel", (256, 8, 16, 16, 768)),
        ("llama2", "271M", (1024, 16, 8, 8, 2816)),
        ("llama2", "1B", (2048, 18, 16, 16, 5632)),
        ("llama2", "7B", (4096, 32, 32, 32, 11008)),
        ("llama2", "13B", (5120, 40, 40, 40, 13824)),
        ("llama2", "26B", (5120, 80, 40, 40, 13824)),
        ("llama2", "70B", (8192, 80, 64, 8, 28672)),
    ],
)
def test_flavors(name, flavor, sizes):
    shape = resolve_shape(ModelConfig(name=name, flavor=flavor), {"llama2": 32000, "llama3": 128256}[name])
    assert (shape.dim, shape.n_layers, shape.n_heads, shape.n_kv_heads, shape.ffn_hidden_dim) == sizes
    assert shape.rope_theta == {"llama2": 1e4, "llama3": 5e5}[name]
    with torch.device("meta"):
        count = sum(weight.numel() for weight in Decoder(shape.spec, choose_kernels(CPU, reference=True)).parameters())
    assert count == shape.parameter_count == {"7B": 6_738_415_616, "8B": 8_030_261_248}.get(flavor, count)


@pytest.mark.parametrize(
    ("name", "tied", "depth_init", "std"),
    [
        ("tok_embeddings", False, True, 1.0),
        ("tok_embeddings", True, True, 0.9866 / 16),  # what is left of the spread after cutting at three times it
        ("output", False, True, 0.9866 / 16),
        *((f"layers.3.{part}", False, True, 0.02) for part in ("attention.wq", "attention.wv", "feed_forward.w1")),
        ("layers.0.attention.wo", False, True, 0.02 / 2**0.5),
        ("layers.3.feed_forward.w2", False, True, 0.02 / 8**0.5),
        ("layers.3.feed_forward.w3", False, False, 0.02 / 16**0.5),
    ],
)
def test_initial_spread(name, tied, depth_init, std):
    shape, weight = resolve_shape(ModelConfig(tie_embeddings=tied), 1000), torch.empty(1000, 256)
    fill(weight, name, describe(shape, depth_init).params[f"{name}.weight"].init, seed=0)
    assert weight.std().item() == pytest.approx(std, rel=0.005)
    assert weight.mean().abs() < 0.01 * std
    assert (weight.abs().max() <= 3 / 16) == (name != "tok_embeddings" or tied)
    assert len(weight[:, :8].unique(dim=0)) == 1000


def test_initial_weights_follow_seed_and_name():
    def initialised(name, seed):
        fill(weight := torch.empty(4, 8), name, resolve_shape(ModelConfig(), 10).spec.tensors()[name].init, seed)
        return weight

    first = initialised("layers.0.attention.wq.weight", 0)
    assert torch.equal(first, initialised("layers.0.attention.wq.weight", 0))
    assert not torch.equal(first, initialised("layers.0.attention.wq.weight", 1))
    assert not torch.equal(first, initialised("layers.0.attention.wk.weight", 0))
    assert initialised("layers.0.ffn_norm.weight", 0).eq(1).all()


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
def test_rope_at_position_100_000(dtype, tolerance, native):
    shape = dataclasses.replace(resolve_shape(ModelConfig(), 10), head_dim=128)
    x, positions = torch.randn(1, 2, 3, 128).to(dtype), torch.tensor([[100_000, 100_001]])
    frequencies = torch.tensor([500_000 ** (-pair / 64) for pair in range(64)], dtype=torch.float64)
    turned = (
        torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) * (1j * positions[..., None, None] * frequencies).exp()
    )
    found = Pointwise(native).rotate(x, rotations(positions, shape.rope(), 128))
    torch.testing.assert_close(found.double(), torch.view_as_real(turned).flatten(-2), rtol=0, atol=tolerance)


@pytest.mark.parametrize("tied", [False, True])
def test_flops_match_a_counter(tied):
    shape = resolve_shape(tiny(tied=tied).model)
    model, tokens = sharp_model(shape, choose_kernels(CPU, reference=True)), torch.randint(101, (2, 36))
    with FlopCounterMode(display=False) as counter:
        model(tokens, None, tokens).backward()
    assert counter.get_total_flops() == tokens.numel() * shape.flops_per_token(36)


@pytest.mark.parametrize("attention", ["native", "sdpa"])
def test_runs_on_fake_tensors(attention):
    from torch._subclasses.fake_tensor import FakeTensorMode

    kernels = choose_kernels(CPU, attention, work=Workload(document_masking=True))
    with FakeTensorMode():
        model, tokens = (
            Decoder(resolve_shape(tiny(layers=1).model).spec, kernels),
            torch.zeros(2, 36, dtype=torch.int64),
        )
        model(tokens, tokens, tokens).backward()
    assert all(weight.grad.shape == weight.shape for weight in model.parameters())
