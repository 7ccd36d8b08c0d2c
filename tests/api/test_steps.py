import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.helpers import case_id
from torchtitan import make_train_step, shard
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.handwritten import find_blocks

MAX_NORM = 0.05


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(2))
        self.head = nn.Linear(6, 11)
        self.head.weight = self.table.weight
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).clone()


def loss_fn(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def start():
    """Lopsided labels, with one row that has none, so that a mean of means would show."""
    torch.manual_seed(1)
    batches = torch.randint(11, (3, 2, 7, 5))
    batches[:, 1, 0], batches[:, 1, 1, 1:], batches[:, 1, 5, 3:] = -100, -100, -100
    return Network(), batches


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().tolist()


def record(model, loss, norm):
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    return [float(loss), float(norm), [whole(w.grad) for w in weights], [whole(w) for w in weights]]


def plain():
    model, batches = start()
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), []
    for tokens, labels in batches:
        optimizer.zero_grad()
        (loss := loss_fn(model(tokens), labels)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        steps.append(record(model, loss.detach(), norm))
    assert norm > MAX_NORM
    return steps


def ours(wrap=lambda model: model, rows=slice(None), **options):
    model, batches = start()
    model = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    step = make_train_step(model, loss_fn, optimizer, max_norm=MAX_NORM, **options)
    return [record(model, *step(tokens[rows], labels[rows])[:2]) for tokens, labels in batches]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulation": 3},
        {"accumulation": 7},
        {"recompute": "full"},
        {"recompute": "op"},
        {"recompute": 2, "compile": "aot_eager", "accumulation": 2},
    ],
    ids=case_id,
)
def test_follows_a_plain_loop(options):
    torch.testing.assert_close(ours(**options), plain(), atol=1e-6, rtol=1e-5)


def on_two_ranks(world):
    rows = slice(0, 3) if world.rank == 0 else slice(3, 7)
    replicas = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    wraps = (
        shard,
        lambda model: shard(model, mesh=replicas),
        lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    )
    model = Network()
    stale = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="before the model was sharded"):
        make_train_step(shard(model), loss_fn, stale)
    return [*(ours(wrap, rows, accumulation=2, recompute="full") for wrap in wraps), ours()]


def test_sharding_is_a_separate_call_that_changes_nothing():
    for results in run_ranks(2, "cpu", on_two_ranks):
        torch.testing.assert_close(results, [plain()] * 4, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(("recompute", "calls"), [("none", [1, 1]), (2, [1, 2]), ("full", [2, 2])])
def test_the_policy_says_which_blocks_run_again(recompute, calls):
    (model, batches), seen = start(), [0, 0]
    for index, block in enumerate(model.blocks):
        block[0].register_forward_hook(lambda *_, index=index: seen.__setitem__(index, seen[index] + 1))
    make_train_step(model, loss_fn, torch.optim.SGD(model.parameters()), recompute=recompute)(*batches[0])
    assert seen == calls


def test_takes_tuples_keywords_and_any_loss():
    first, (a, b, y) = nn.Bilinear(3, 3, 3), torch.randn(3, 5, 3)
    for inputs in ((a, b), {"input1": a, "input2": b}):
        model = copy.deepcopy(first)
        result = make_train_step(model, nn.MSELoss(), torch.optim.Adam(model.parameters()), accumulation=2)(inputs, y)
        torch.testing.assert_close(result.loss, F.mse_loss(first(a, b), y))
        assert not torch.equal(model.weight, first.weight)


def test_count_weighs_the_accumulation_steps():
    model, x, y = nn.Linear(3, 1), torch.randn(4, 3), torch.tensor([[1.0], [0], [2], [3]])

    def masked(outputs, targets):
        return (outputs - targets)[targets > 0].square().mean()

    expected = masked(model(x), y)
    step = make_train_step(
        model, masked, torch.optim.SGD(model.parameters()), accumulation=2, count=torch.count_nonzero
    )
    torch.testing.assert_close(step(x, y).loss, expected)


def test_autocast_computes_in_that_dtype():
    model, seen = nn.Linear(3, 3), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    make_train_step(model, F.mse_loss, torch.optim.SGD(model.parameters()), autocast=torch.bfloat16)(*torch.ones(2, 3))
    assert (seen, model.weight.grad.dtype) == ([torch.bfloat16], torch.float32)


def test_a_bad_step_never_reaches_the_weights():
    model = nn.Linear(3, 3)
    before, step = model.weight.clone(), make_train_step(model, F.mse_loss, torch.optim.Adam(model.parameters()))
    assert step(torch.full((2, 3), torch.inf), torch.ones(2, 3)).skipped
    assert torch.equal(model.weight, before)
    assert not step(*torch.ones(2, 2, 3)).skipped


def test_blocks_are_the_members_of_the_outermost_lists():
    model = Network()
    assert find_blocks(nn.ModuleDict({"inner": nn.ModuleList([model])})) == [model]
    assert find_blocks(model) == list(model.blocks)
    assert find_blocks(model.blocks[0]) == [model.blocks[0][0], model.blocks[0][2]]


@pytest.mark.parametrize(
    "options",
    [
        {"accumulation": 0},
        {"accumulation": 8},
        {"max_norm": -1},
        {"recompute": "all"},
        {"autocast": torch.float16},
        {"blocks": [nn.Identity()]},
    ],
    ids=case_id,
)
def test_wrong_options_are_named(options):
    model, batches = start()
    with pytest.raises(ValueError, match=next(iter(options))):
        make_train_step(model, loss_fn, torch.optim.SGD(model.parameters()), **options)(*batches[0])


def test_a_list_of_optimizers_acts_as_one():
    model, batches = start()
    weights = list(model.parameters())
    optimizers = [torch.optim.SGD(part, lr=0.5, momentum=0.9) for part in (weights[:3], weights[3:])]
    step = make_train_step(model, loss_fn, optimizers, max_norm=MAX_NORM)
    assert [record(model, *step(tokens, labels)[:2]) for tokens, labels in batches] == ours()
    for wrong, phrase in [(optimizers * 2, "update it twice"), ([], "list of them"), (torch.optim.SGD, "list of them")]:
        with pytest.raises(ValueError, match=phrase):
            make_train_step(model, loss_fn, wrong)
