"""Takes one rule out of CompleteP at a time, and runs the coordinate check on a rank."""

import contextlib
from dataclasses import replace
from unittest import mock

from torchtitan.config.loading import load_config
from torchtitan.models import parametrization
from torchtitan.models.description import describe_decoder
from torchtitan.models.parametrization import CompleteP, factors, folded
from torchtitan.models.specs.decoder import EMBEDDING, DecoderSpec
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.transfer.curves import TransferResult
from torchtitan.verify.transfer.measure import measure_all
from torchtitan.verify.transfer.plan import plan_transfer


def _factor(role, **changes):
    """Each change is a function of the right factors."""

    def wrong(param, base, depth):
        right = factors(param, base, depth)
        return replace(right, **{name: f(right) for name, f in changes.items()}) if param.role == role else right

    return mock.patch.object(parametrization, "factors", wrong)


def _field(name):
    def wrong(param, *others):
        return replace(folded(param, *others), **{name: getattr(param, name)})

    return mock.patch.object(parametrization, "folded", wrong)


def _multipliers(method, keep=lambda name: False):
    right = getattr(CompleteP, method)
    return mock.patch.object(CompleteP, method, lambda *given: {k: x for k, x in right(*given).items() if keep(k)})


def _own_depth(self, depth_init=True, with_tied=False, init_layers=None, right=DecoderSpec.tensors):
    return right(self, depth_init, with_tied)


RULES = {
    None: contextlib.nullcontext(),
    "matrix init": _factor("matrix", init=lambda right: 1),
    "matrix lr": _factor("matrix", lr=lambda right: 1),
    "muon lr": _factor("matrix", muon_lr=lambda right: 1),
    "muon lr as adam's": _factor("matrix", muon_lr=lambda right: right.lr),
    "expert init": _factor("expert", init=lambda right: 1),
    "expert lr": _factor("expert", lr=lambda right: 1),
    "expert's own fan-in": _factor("expert", lr=lambda right: right.lr * right.gradient),
    "router init": _factor("router", init=lambda right: right.init**0.5),
    "router lr": _factor("router", lr=lambda right: 1),
    "head init": _factor("head", init=lambda right: right.init**0.5),
    "head lr": _factor("head", lr=lambda right: 1),
    "embedding lr": _factor("embedding", lr=lambda right: right.gradient),
    "embedding epsilon": _factor("embedding", gradient=lambda right: 1),
    "matrix epsilon": _factor("matrix", gradient=lambda right: 1),
    "norm epsilon": _factor("norm", gradient=lambda right: 1),
    "decay": _field("decay_scale"),
    "branches": _multipliers("_branch_multipliers"),
    "scores": _multipliers("_score_multipliers"),
    "tied logits": _multipliers("_vocabulary_multipliers", keep=lambda name: name == EMBEDDING),
    "embedding scale": _multipliers("_vocabulary_multipliers", keep=lambda name: name != EMBEDDING),
    "init by the base's depth": mock.patch.object(DecoderSpec, "tensors", _own_depth),
}


def check_all(world, cases, factors):
    """A case is the rule to take out, or None, and the flags."""
    results = []
    for rule, words in cases:
        describe_decoder.cache_clear()
        with RULES[rule]:
            plan = plan_transfer(check_recipe(load_config(words), 1), factors)
            results.append(TransferResult.of(plan, measure_all(world, list(plan.jobs.values()))))
    return results
