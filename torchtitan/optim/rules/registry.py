"""The rules that `optimizer.name` can choose."""

from collections.abc import Sequence

from torchtitan.optim.rules.adamw import Adam, AdamW
from torchtitan.optim.rules.base import MatrixRule, ShardRule
from torchtitan.optim.rules.muon import MuonRule
from torchtitan.optim.rules.specs import BUILT_IN, SPECS, Flops, RuleSpec, rule_name

RULES: dict[str, type[ShardRule] | type[MatrixRule]] = {"AdamW": AdamW, "Adam": Adam, "Muon": MuonRule}


def register_update_rule(
    name: str,
    rule: type[ShardRule] | type[MatrixRule],
    *,
    slots: Sequence[str] = (),
    counters: Sequence[str] = (),
    matrix_flops: Flops | None = None,
) -> None:
    """Adds a rule that `optimizer.name` can choose. It replaces another plugin's of that name.

    `rule` is a subclass of `ElementwiseRule`, which takes every parameter, or of `MatrixRule`, which takes the
    matrices inside the blocks and leaves the rest to AdamW.
    `slots` names its state of each weight's shape, and `counters` that of one number. All start at zero.
    `matrix_flops(rows, columns, settings)` is the cost of a `MatrixRule`'s transform, which the ranks share evenly and
    the planner counts. The default is one matmul of the matrix with its transpose.
    """
    if not (isinstance(rule, type) and issubclass(rule, ShardRule | MatrixRule)):
        raise TypeError(f"The rule for {name!r} should be a subclass of ElementwiseRule or MatrixRule.")
    if rule_name(name) in BUILT_IN:
        raise ValueError(f"{name!r} is a built-in rule, whose checkpoints must keep their meaning. Use another name.")
    state = [*slots, *counters]
    is_text = isinstance(slots, str) or isinstance(counters, str)
    if is_text or len(set(state)) < len(state) or not all(map(str.isidentifier, state)):
        raise ValueError(f"The slots and counters of {name!r} should be lists of distinct identifiers.")
    if matrix_flops and not issubclass(rule, MatrixRule):
        raise ValueError(f"matrix_flops is for a MatrixRule, which {name!r} is not.")
    if issubclass(rule, MatrixRule) and not matrix_flops:
        matrix_flops = _gram_flops
    name = rule_name(name) or name
    RULES[name], SPECS[name] = rule, RuleSpec(tuple(slots), tuple(counters), matrix_flops)


def _gram_flops(rows: int, columns: int, settings: object) -> float:
    return 2 * rows * columns * min(rows, columns)
