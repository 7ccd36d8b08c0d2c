"""Value embeddings: against a model without them, and on layouts against one process."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import case_id, tiny
from tests.jobs import finish, tensors_at
from tests.models.sharp import sharp
from tests.parallel.bits import bits_of, differing
from tests.parallel.packed import trace_packed
from tests.parity import Table, tiered
from torchtitan.config.schema import ModelConfig
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.formula.widths import widths_of
from torchtitan.kernels.lookup import look_up
from torchtitan.models.families import FAMILIES, describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.recipe.resolve import runnable_recipe

ON, OFF = {"model__value_embeddings": True, "layers": 2, "steps": 3}, {"model__value_embeddings": None}
LATENT = ON | {"model__name": "deepseek_v3", "experts": 0, "model__n_kv_heads": 12, "model__head_dim": 8}
LATENT |= {"model__qk_rope_head_dim": 4, "model__v_head_dim": 6, "model__kv_lora_rank": 12}
TABLE_OF_LAYER_1 = "layers.1.attention.value_embeddings"


@pytest.mark.parametrize(("case", "module"), [(ON, "wv"), (LATENT, "kv_norm")], ids=["grouped", "latent"])
def test_it_is_the_plain_model_with_a_row_added_to_each_value(case, module):
    (_, model), (_, plain) = sharp(case), sharp(case | OFF)
    plain.load_state_dict(model.state_dict(), strict=False)
    tokens, labels = torch.randint(101, (2, 3, 9))  # too few for the fused projection, which calls no hook
    tables = [block.attention.value_embeddings for block in model.layers.values()]
    for block, table in zip(plain.layers.values(), tables, strict=True):
        block.attention.get_submodule(module).register_forward_hook(
            lambda _, __, out, table=table: out + (F.one_hot(tokens, 101).float() @ table).view(out.shape)
        )
    found, wanted = model(tokens, None, labels), plain(tokens, None, labels)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, tables), torch.autograd.grad(wanted, tables))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.has_specs])
def test_every_family_takes_them_and_counts_no_flops_for_them(name):
    plain, full = (describe(resolve_shape(ModelConfig(name=name, value_embeddings=on), 64)) for on in (False, True))
    added = [param for key, param in full.params.items() if key not in plain.params]
    assert len(added) == len(full.cost.layers) - len(full.gated_deltas)
    assert all(param.init.is_constant and not param.is_matrix for param in added)
    assert full.cost.parameters - plain.cost.parameters == sum(param.numel for param in added)
    assert full.flops_per_token(36) == plain.flops_per_token(36)


def test_the_planner_holds_a_ranks_share_of_them():
    plain, full = (next(iter(widths_of(runnable_recipe(tiny(**ON | off, tp=2), 2)).values())) for off in (OFF, {}))
    assert (full.weights - plain.weights, full.multiplied) == (101 * 24 / 2, plain.multiplied)


@pytest.mark.parametrize("case", [ON, LATENT], ids=["grouped", "latent"])
def test_generation_from_the_cache_is_that_of_the_forward_pass(case):
    (shape, model), prompts = sharp(case), [[5, 9, 2, 77, 31, 8, 8], [3]]
    generator = TextGenerator(model.eval(), describe(shape), vocab_size=101)
    for prompt, made in zip(prompts, generator.generate(prompts, 12, Sampling(temperature=0)), strict=True):
        assert model(torch.tensor([prompt + made]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == made


@pytest.mark.slow
def test_the_compiled_gradient_has_the_bits_of_the_eager_one():
    table, tokens, grad = torch.randn(5, 32, requires_grad=True), torch.randint(5, (4, 512)), torch.randn(4, 512, 32)
    eager, compiled = (
        torch.autograd.grad(each(table, tokens), table, grad)[0] for each in (look_up, torch.compile(look_up))
    )
    assert torch.equal(eager, compiled)


BY_OP, MTP = {"recompute": "selective", "selective": "op"}, {"model__mtp__depth": 1}
CASES = [
    ON | {"pp": 2, "schedule": "ZBVZeroBubble", "layers": 4, "tied": True},
    ON | BY_OP | {"tp": 2, "split_attention": "1"},
    ON | {"cp": 2, "data__document_masking": True, "recompute": "full"},
    ON | {"shard": 2, "optimizer__name": "Muon"},
    ON | BY_OP | {"tp": 2, "compile__enable": True, "compile__backend": "aot_eager"},
    ON | {"pp": 2, "tp": 2, "schedule": "1F1B"},
    ON | {"shard": 2, "tp": 2, "in_backward": True},
    LATENT | {"tp": 2, "cp": 2},
]
TABLE, WITH_DEPTHS = Table(CASES, trace_packed), Table([ON | MTP | {"pp": 2}])


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in CASES[:2]), ids=case_id)
def test_a_layout_matches_one_process(case):
    TABLE.assert_matches(case)


@pytest.mark.slow
def test_a_pipeline_with_multi_token_prediction_matches_one_process():
    WITH_DEPTHS.assert_matches(WITH_DEPTHS.cases[0])


@pytest.mark.slow
def test_the_bitwise_mode_keeps_the_bits():
    recipe = ON | {"precision": "bfloat16", "optimizer__name": "Muon"}
    alone, *others = bits_of(recipe, recipe | BY_OP | {"shard": 2, "threads": 3}, recipe | {"pp": 2})
    assert alone[TABLE_OF_LAYER_1].any()
    assert [differing(found, alone) for found in others] == [[], []]


@pytest.mark.slow
def test_a_larger_vocabulary_keeps_their_rows(tmp_path):
    finish(tmp_path / "small", **ON | {"steps": 2})
    start = {"checkpoint__initial_load_path": tmp_path / "small/checkpoint/step-2", "lr": 0}
    start |= {"checkpoint__accept_changes": "model"}
    finish(tmp_path / "large", **ON | start | {"steps": 2, "model__vocab_size": 110, "tp": 2})
    small, large = (tensors_at(tmp_path / name, 2)[TABLE_OF_LAYER_1] for name in ("small", "large"))
    assert small.any() and torch.equal(large[:101], small)
    torch.testing.assert_close(large[101:], small.mean(0).expand(9, -1))
