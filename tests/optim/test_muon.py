import math
import random
from collections import Counter

import pytest
import torch

from tests.helpers import ROOT, tiny
from tests.optim.plain_muon import STANDARD, PlainMuon, as_matrices, orthogonalised
from torchtitan.config.schema import OptimizerConfig, OptimizerGroupConfig
from torchtitan.errors import InputError
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.linear import Matmul
from torchtitan.models.build import build_module
from torchtitan.models.families import describe
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.owners import MatrixStack, assign_matrices
from torchtitan.optim.rules.base import Compute
from torchtitan.optim.rules.muon import _POLAR_EXPRESS, MuonRule
from torchtitan.recipe.resolve import check_recipe

MATRICES = {"wide": (24, 40), "tall": (40, 24), "square": (32, 32), "also_wide": (24, 40)}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def parameters(shapes, device="cpu"):
    ours = {name: torch.randn(shape, device=device, requires_grad=True) for name, shape in shapes.items()}
    return ours, {name: weight.detach().clone().requires_grad_() for name, weight in ours.items()}


def step(optimizer, theirs, divisor=1.0):
    for name, weight in optimizer.weights.items():
        weight.grad = torch.randn_like(weight)
        theirs[name].grad = weight.grad / divisor
    verdict = (torch.tensor(value, device=weight.device) for value in (False, divisor))
    optimizer.update(list(optimizer.weights), 0.1, *verdict)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")
@pytest.mark.parametrize("device", DEVICES)
def test_one_step_matches_pytorchs_muon_in_bfloat16(device):
    ours, theirs = parameters(MATRICES | {"in_strips": (400, 384)}, device)
    before = {name: weight.detach().clone() for name, weight in ours.items()}
    optimizer = ModelOptimizer(
        ours, OptimizerConfig(name="Muon"), Compute(torch.bfloat16, on_cpu=device == "cpu"), as_matrices(ours, ours)
    )
    expected = torch.optim.Muon(theirs.values(), lr=0.1, adjust_lr_fn="match_rms_adamw")
    step(optimizer, theirs)
    expected.step()
    for name, weight in theirs.items():
        torch.testing.assert_close(optimizer.state[name], expected.state[weight])
        # Its norm is rounded to bfloat16 and ours is not, so the roundings that follow differ. Each is 0.4%.
        assert (ours[name] - weight).norm() < 0.04 * (weight - before[name]).norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        ({}, {}),
        ({"nesterov": False, "momentum": 0.5}, {"nesterov": False, "momentum": 0.5}),
        ({"ns_steps": 3}, {"steps": STANDARD[:3]}),
        ({"coefficients": [1.5, -0.5, 0.0]}, {"steps": [(1.5, -0.5, 0)] * 5}),
        ({"coefficients": "polar_express"}, {"steps": _POLAR_EXPRESS, "margin": 1.02}),
    ],
)
def test_follows_the_plain_rule_in_float32_and_leaves_the_rest_to_adamw(settings, plain, device):
    ours, theirs = parameters(MATRICES | {"experts": (3, 8, 12), "embedding": (9, 4)}, device)
    groups = [OptimizerGroupConfig(match="^tall", lr_scale=0.25, weight_decay=0.0, offload_state=True)]
    config = OptimizerConfig(name="Muon", groups=groups, muon=settings | {"precision": "float32"})
    optimizer = ModelOptimizer(ours, config, Compute(torch.bfloat16), as_matrices(ours, [*MATRICES, "experts"]))
    groups = [
        {"params": [theirs[name] for name in ("wide", "square", "also_wide")]},
        {"params": [theirs["tall"]], "lr": 0.025, "weight_decay": 0.0},
        {"params": [theirs["experts"]], "matrices": list},
    ]
    adamw = torch.optim.AdamW([theirs["embedding"]], 0.1, betas=(0.9, 0.95), weight_decay=0.1)
    expected, seen = PlainMuon(groups, 0.1, **plain), []
    optimizer.observers += [lambda name, grad: seen.append(torch.allclose(grad, 3 * theirs[name].grad))] * 2
    for _ in range(3):
        step(optimizer, theirs, divisor=3.0)
        expected.step()
        adamw.step()
    torch.testing.assert_close(ours, theirs)
    assert seen == [True] * 3 * 2 * len(ours)
    for name, weight in theirs.items():
        state = (adamw if name == "embedding" else expected).state[weight]
        torch.testing.assert_close(optimizer.state[name], state, check_device=False)
        assert ours[name].grad is None


def test_polar_express_brings_singular_values_closer_to_one():
    matrix = torch.diag(torch.logspace(0, -2, 20))[None]
    rules = (
        MuonRule(OptimizerConfig(muon={"coefficients": name}), Compute()) for name in ("standard", "polar_express")
    )
    standard, express = ((rule.transform(matrix.clone())[0].diag() - 1).abs().max() for rule in rules)
    assert express < 0.16 < 0.3 < standard


@pytest.mark.parametrize("shape", [(390, 400), (800, 390), (64, 200), (1, 7)])
def test_each_matmul_of_a_cpu_gives_the_plain_result(shape):
    matrices = torch.randn(2, *shape)
    matrices[1] = 0  # as an expert's gradient, if no token chose it
    x = matrices[0].double() / matrices[0].double().norm()
    for a, b, c in STANDARD:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    expected = torch.stack([x.float(), matrices[1]])
    for matmul in {Matmul(), Matmul(use_onednn=True), choose_kernels(torch.device("cpu"), work=Workload()).matmul}:
        if not matmul.use_onednn or torch.backends.mkldnn.is_available():
            torch.testing.assert_close(
                MuonRule(OptimizerConfig(), Compute(matmul=matmul)).transform(matrices.clone()), expected
            )


@pytest.mark.parametrize("coefficients", ["standard", "polar_express"])
@pytest.mark.parametrize("rank", [1, 96])
def test_following_the_gram_matrix_stays_accurate_when_singular_values_are_small(rank, coefficients):
    matrix = (torch.randn(96, rank) / torch.arange(1, rank + 1) ** 2) @ torch.randn(rank, 300)
    plain = {"steps": _POLAR_EXPRESS, "margin": 1.02} if coefficients == "polar_express" else {}
    expected = orthogonalised(matrix, **plain)
    matmul = Matmul(use_onednn=torch.backends.mkldnn.is_available())
    found = MuonRule(OptimizerConfig(muon={"coefficients": coefficients}), Compute(matmul=matmul)).transform(
        matrix[None]
    )
    assert (found - expected).norm() < 3e-4 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1.0])
def test_a_skipped_step_changes_nothing(bad, device):
    ours, theirs = parameters(MATRICES | {"norm": (4,)}, device)
    settings = OptimizerConfig(name="Muon", groups=[OptimizerGroupConfig(match="wide", offload_state=True)])
    optimizer = ModelOptimizer(ours, settings, params=as_matrices(ours, MATRICES))
    step(optimizer, theirs)
    tensors = [*ours.values(), *(tensor for state in optimizer.state.values() for tensor in state.values())]
    before = [tensor.detach().clone() for tensor in tensors]
    for weight in ours.values():
        weight.grad = torch.full_like(weight, bad)
    optimizer.update(list(ours), 0.1, torch.tensor(True, device=device), torch.tensor(bad, device=device))
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "taken"),
    [
        ({"model__name": "qwen3", "model__attention_bias": True}, "wq wk wv wo w1 w2 w3"),
        (
            {"model__name": "deepseek_v3", "model__n_kv_heads": None, "model__qk_rope_head_dim": 2},
            "wq wkv_a wkv_b wo w1 w2 w3 w1 w2 w3",
        ),
        ({"model__name": "gpt2", "plugins": ROOT / "examples" / "gpt2.py", "model__n_kv_heads": None}, None),
    ],
)
def test_it_takes_the_matrices_inside_the_blocks_except_routers(model, taken):
    shape = check_recipe(tiny(**model), 1).shape
    module, description = build_module(shape), describe(shape)
    optimizer = ModelOptimizer(dict(module.named_parameters()), OptimizerConfig(name="Muon"), params=description.params)
    names = [name for name in optimizer.weights if name in optimizer.matrices]
    last = [
        name.removesuffix(".weight").split(".")[-1] for name in names if name.startswith(f"{description.blocks}.3.")
    ]
    assert last == taken.split() if taken else len(last) == 6
    left = {name for name, weight in module.named_parameters() if weight.ndim > 1} - set(names)
    assert left and all(".router." in name or not name.startswith(f"{description.blocks}.") for name in left)


@pytest.mark.parametrize("seed", range(40))
def test_each_matrix_has_one_owner_and_the_work_is_even_and_the_buckets_are_bounded(seed):
    draw = random.Random(seed)
    shapes = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(3)]
    stacks = {
        str(index): MatrixStack(draw.choice([0, 1, 1, 7]), draw.choice(shapes)) for index in range(draw.randint(1, 30))
    }
    owners, bucket = draw.choice([1, 2, 3, 8, 512]), draw.choice([1, 50, 400])
    seen, loads = Counter(), [0] * owners
    for runs in assign_matrices(stacks, owners, lambda rows, columns: rows * rows * columns, bucket):
        held = {}
        for name, start, stop, owner in runs:
            seen.update((name, index) for index in range(start, stop))
            loads[owner] += (stop - start) * stacks[name].shape[0] * math.prod(stacks[name].shape)
            held.setdefault(owner, []).extend([math.prod(stacks[name].shape)] * (stop - start))
        assert all(len(sizes) == 1 or sum(sizes) <= bucket for sizes in held.values())
    assert seen == Counter((name, index) for name, stack in stacks.items() for index in range(stack.matrices))
    assert max(loads) - min(loads) <= max(rows * rows * columns for rows, columns in shapes)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"optimizer__name": "muon", "in_backward": True}, "'Muon' cannot work with optimizer.early_step_in_backward"),
        ({"optimizer__name": "sgd"}, "optimizer.name = 'sgd' is unknown. Use AdamW, Adam"),
        ({"optimizer__muon__coefficients": "1,2,nan"}, "or three numbers"),
        (
            {
                "optimizer__name": "Muon",
                "optimizer__muon__coefficients": "polar_express",
                "optimizer__muon__ns_steps": 6,
            },
            "ns_steps = 6 does not suit",
        ),
    ],
)
def test_refusals(case, message):
    with pytest.raises(InputError, match=message):
        check_recipe(tiny(**case), 1)


def test_muons_keys_are_idle_under_adamw():
    keys = {"optimizer__muon__coefficients": "3,-3.2,1.2"}
    assert tiny(**keys).optimizer.muon.coefficients == [3, -3.2, 1.2]
    assert not check_recipe(tiny(**keys, optimizer__name="Muon"), 1).notes()
    (note,) = check_recipe(tiny(**keys), 1).notes()
    assert note == "optimizer.muon.coefficients: no effect, since optimizer.name is not Muon."
