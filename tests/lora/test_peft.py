"""Adapters against `peft`: an export's logits for every family, and the loss and every gradient on each layout."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.helpers import case_id, ranks_of
from tests.lora.on_ranks import BATCH, LENGTH, first_steps, job, train_and_export
from tests.models.in_transformers import MODELS, SPARSE_MODELS, TOKENS, assert_same_logits, make, ours, reload
from tests.parity import tiered
from torchtitan.checkpoint.interop.peft_adapter import AdapterExport
from torchtitan.checkpoint.open import open_stored, with_base
from torchtitan.config.schema import Config
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.resolve import shape_from
from torchtitan.runtime.world import single_process_world

peft = pytest.importorskip("peft")

FIELDS = MODELS | SPARSE_MODELS | {"llama": {"attention_bias": True, "mlp_bias": False}}
EVERY_LINEAR, A_FEW = ".", "wq,wb,w3"  # the second leaves out some parts of fused matrices


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a folder with a random `model`, the `run` of two steps on it, and that run's two exports."""

    @functools.cache
    def home_of(model_type, targets):
        home = tmp_path_factory.mktemp(model_type)
        make(home / "model", model_type, **FIELDS[model_type])
        if model_type in SPARSE_MODELS:
            (home / "sparse").touch()
        np.save(home / "tokens.npy", np.random.default_rng(1).integers(101, size=4 * BATCH * (LENGTH + 1)))
        run_ranks(1, "cpu", train_and_export, home, targets)
        return home

    return home_of


def in_peft(home):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(reload(home / "model"), home / "adapter", is_trainable=True)
    assert not [each for each in caught if "missing" in str(each.message).lower()]
    # It passes over a target that it does not find.
    assert len(load_file(home / "adapter/adapter_model.safetensors")) == sum(
        w.requires_grad for w in model.parameters()
    )
    return model.eval()


EXPORTS = [(name, EVERY_LINEAR) for name in FIELDS] + [("qwen3_next", A_FEW), ("gpt_oss", "w3")]


@pytest.mark.parametrize("case", tiered(EXPORTS, lambda case: case == ("qwen3_next", EVERY_LINEAR)), ids="-".join)
def test_both_exports_give_the_same_logits(trained, case):
    home = trained(*case)
    adapted, base = in_peft(home), reload(home / "model")
    assert_same_logits(ours(home / "merged"), adapted)
    assert_same_logits(lambda tokens: reload(home / "merged")(tokens, use_cache=False).logits, adapted)
    assert (adapted(TOKENS, use_cache=False).logits - base(TOKENS, use_cache=False).logits).abs().max() > 0.01


class Gradients:
    """Shows the gradients of all ranks' traces as stored tensors."""

    def __init__(self, traces, shapes):
        self.shapes, self.dtypes, self._traces = shapes, dict.fromkeys(shapes, torch.float32), traces

    def read(self, parts):
        for name, part in parts.items():
            part.values.fill_(torch.nan)
            for shard in (trace.gradients[name] for trace in self._traces if name in trace.gradients):
                part.take(shard.box, torch.from_numpy(shard.values))


def assert_matches_peft(home, traces):
    """A fused matrix has one adapter there, whose B has zeros where no adapter of ours has a parameter."""
    model, world = in_peft(home), single_process_world()
    batch = torch.from_numpy(np.load(home / "tokens.npy")).view(-1, LENGTH + 1)[:BATCH]
    loss = F.cross_entropy(model(batch[:, :-1], use_cache=False).logits.flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    assert [trace.losses[0] for trace in traces] == pytest.approx([loss.item()] * len(traces), abs=1e-5)

    opened = with_base(open_stored(str(home / "run"), Config(), world), Config(), world)
    spec, architecture = shape_from(opened.state.sizes).spec, opened.base.tensors.storage.architecture
    export = AdapterExport(opened.state.adapters, spec, architecture, False, None, {}, {})
    readers = export.readers(Gradients(traces, opened.tensors.shapes))
    theirs = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    assert readers.keys() == theirs.keys()
    for name, weight in theirs.items():
        expected = weight.grad * (weight != 0)
        assert (
            expected.any() and (readers[name]() * (weight != 0) - expected).abs().max() <= 1e-4 * expected.abs().max()
        ), name


TWO_STAGES = {"pp": 2, "microbatches": 2}
LAYOUTS = [
    ("qwen3_next", [{"tp": 2}, {"shard": 2, "ep": 2, "local": 2}]),
    ("qwen3_next", [{}, {"reference": True}, {"training__bitwise": True}, {"recompute": "full"}]),
    ("qwen3_next", [{"cp": 2}, TWO_STAGES]),
    ("qwen2", [{"tp": 2}, {"cp": 2}, TWO_STAGES, {"shard": 2, "local": 1}, {"tp": 2, "whole_logits": True}]),
    ("deepseek_v3", [{"tp": 2}, {"tp": 2, "ep": 2}, {"cp": 2, "ep": 2, "training__bitwise": True}]),
    ("gpt_oss", [{"tp": 2, "cp": 2, "ep": 2, **TWO_STAGES}]),
]


@pytest.mark.parametrize(
    "case", tiered(LAYOUTS, LAYOUTS[0].__eq__), ids=lambda case: f"{case[0]}-{','.join(map(case_id, case[1]))}"
)
def test_the_loss_and_every_gradient_are_those_of_peft(trained, case):
    home, layouts = trained(case[0], EVERY_LINEAR), case[1]
    start = {"checkpoint__initial_load_path": home / "run/checkpoint/step-2", "training__max_norm": 0}
    configs = [job(home, EVERY_LINEAR, **start | layout) for layout in layouts]
    for traces in zip(*run_ranks(ranks_of(layouts[0]), "cpu", first_steps, configs), strict=True):
        assert_matches_peft(home, traces)
