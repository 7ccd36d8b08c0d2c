"""Divides the ranks and a step's batch, and refuses degrees that do not divide what they must."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from torchtitan.config.schema import ParallelismConfig, TrainingConfig
from torchtitan.errors import InputError, either
from torchtitan.layout.model_cost import ModelCost


@dataclass(frozen=True)
class Layout:
    """Holds the degrees in mesh order, where the last varies fastest over the ranks."""

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1  # no dimension of its own: it divides the ranks of dp_shard x cp x tp in another way

    def dimensions(self) -> dict[str, int]:
        """Returns the five degrees that multiply to the rank count."""
        return {name: degree for name, degree in asdict(self).items() if name != "ep"}

    def degrees(self) -> dict[str, int]:
        return asdict(self) if self.ep > 1 else self.dimensions()

    @property
    def expert_shards(self) -> int:
        """The number of ranks over which FSDP shards a routed expert."""
        return self.dp_shard * self.cp * self.tp // self.ep if self.ep > 1 else self.dp_shard * self.cp

    @property
    def dp(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    def __str__(self) -> str:
        mesh = " x ".join(f"{name} {degree}" for name, degree in self.dimensions().items() if degree > 1)
        return f"{mesh}, with ep {self.ep}" if self.ep > 1 else mesh or "one process"


@dataclass(frozen=True)
class BatchPlan:
    """Gives each data-parallel rank consecutive sequences of a step. Where they do not divide, the first get more.

    All ranks run the same accumulation steps, and fill what their share leaves empty with blank sequences.
    """

    global_size: int
    local_batch_size: int
    replicas: int = 1
    unit: int = 1  # the sequences that are never parted: the microbatch of the bitwise mode

    def share(self, replica: int) -> range:
        each, more = divmod(self.global_size // self.unit, self.replicas)
        start, stop = ((index * each + min(index, more)) * self.unit for index in (replica, replica + 1))
        return range(start, stop)

    @property
    def longest_share(self) -> int:
        return round_up(self.global_size, self.replicas * self.unit) // self.replicas

    @property
    def accumulation_steps(self) -> int:
        return -(-self.longest_share // self.local_batch_size)

    @property
    def rows(self) -> int:
        """The sequences that each rank runs in a step, blank ones included."""
        return self.accumulation_steps * self.local_batch_size

    @property
    def blank_share(self) -> float:
        """The share of all ranks' rows that are blank."""
        return 1 - self.global_size / (self.rows * self.replicas)

    @property
    def is_even(self) -> bool:
        return self.longest_share * self.replicas == self.global_size


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def even_part(total: int, limit: int) -> int:
    """Returns the smallest size that holds `total` in as few parts as the size `limit` does."""
    return math.ceil(total / math.ceil(total / limit))


def multiples_around(number: int, factor: int) -> list[int]:
    below = number // factor * factor
    return [multiple for multiple in (below, below + factor) if multiple > 0]


def resolve_layout(parallelism: ParallelismConfig, ranks: int) -> Layout:
    degrees = {
        "pipeline_parallel_degree": parallelism.pipeline_parallel_degree,
        "data_parallel_replicate_degree": parallelism.data_parallel_replicate_degree,
        "data_parallel_shard_degree": parallelism.data_parallel_shard_degree,
        "context_parallel_degree": parallelism.context_parallel_degree,
        "tensor_parallel_degree": parallelism.tensor_parallel_degree,
    }
    shard = parallelism.data_parallel_shard_degree
    if shard == 0:
        raise InputError("parallelism.data_parallel_shard_degree = 0 should be at least 1, or -1 for the ranks left.")
    product = math.prod(degree for degree in degrees.values() if degree > 0)
    given = " x ".join(f"parallelism.{name} = {degree}" for name, degree in degrees.items() if degree > 1)
    if shard == -1 and ranks % product:
        raise InputError(
            f"{given} does not divide the rank count of {ranks}. "
            f"Launch {either(multiples_around(ranks, product))} ranks, or change the degrees."
        )
    if shard > 0 and product != ranks:
        raise InputError(
            f"The degrees ({given or 'all 1'}) multiply to {product}, not the rank count of {ranks}. Launch {product}, "
            "or set parallelism.data_parallel_shard_degree = -1 to take the ranks that are left."
        )
    return Layout(*(ranks // product if degree == -1 else degree for degree in degrees.values()))


def expert_degrees(layout: Layout, model: ModelCost) -> list[int]:
    """Returns the degrees of expert parallelism that divide both the ranks and the experts."""
    return divisors(math.gcd(layout.dp_shard * layout.cp * layout.tp, *(layer.n_experts for layer in model.layers)))


def with_experts(layout: Layout, parallelism: ParallelismConfig, model: ModelCost) -> Layout:
    degree, ranks = parallelism.expert_parallel_degree, layout.dp_shard * layout.cp * layout.tp
    if not model.is_sparse:
        return layout
    if degree not in (possible := expert_degrees(layout, model)):
        if experts := next((layer.n_experts for layer in model.layers if layer.n_experts % degree), None):
            what, more = f"the model's {experts} experts", ""
        else:
            what = f"the {ranks} ranks of dp_shard x cp x tp"
            more = f", or launch a multiple of {math.lcm(degree, layout.cp * layout.tp) * layout.ranks // ranks} ranks"
        raise InputError(
            f"parallelism.expert_parallel_degree = {degree} does not divide {what}. Use {either(possible)}{more}."
        )
    return replace(layout, ep=degree)


def resolve_batch(training: TrainingConfig, layout: Layout) -> BatchPlan:
    """Splits a step into the fewest equal accumulation steps that fit. A pipeline may then choose others."""
    size, limit = training.global_batch_size, training.local_batch_size
    if size == 0:
        raise InputError("training.global_batch_size = 0 should be at least 1, or -1 to derive it.")
    if size == -1:
        size = limit * layout.dp
    unit = _bitwise_microbatch(training, size) if training.bitwise else 1
    if layout.dp * unit > size:
        parts = f"microbatches of training.bitwise_microbatch_size = {unit}" if unit > 1 else "sequences"
        raise InputError(
            f"training.global_batch_size = {size} cannot be shared by {layout.dp} data-parallel ranks, since they are "
            f"more than its {parts}. Use at least {layout.dp * unit}, or a data-parallel degree of at most "
            f"{size // unit}."
        )
    plan = BatchPlan(size, unit, layout.dp, unit)
    if training.bitwise:
        return plan
    share = plan.longest_share
    if plan.is_even:
        return replace(plan, local_batch_size=max(factor for factor in divisors(share) if factor <= limit))
    return replace(plan, local_batch_size=even_part(share, limit))


def _bitwise_microbatch(training: TrainingConfig, global_size: int) -> int:
    size, limit = training.bitwise_microbatch_size, training.local_batch_size
    if size > limit:
        raise InputError(
            f"training.bitwise_microbatch_size = {size} is more than a rank may hold at once, which is "
            f"training.local_batch_size = {limit}. Raise that to {size}, or use a smaller microbatch."
        )
    if global_size % size:
        raise InputError(
            f"training.bitwise_microbatch_size = {size} does not divide the global batch of {global_size}. Set "
            f"training.global_batch_size to {either(multiples_around(global_size, size))}, or use a microbatch of "
            f"{either([factor for factor in divisors(global_size) if factor <= limit])}."
        )
    return size


def split_layers(chosen: Iterable[int] | None, model: ModelCost) -> set[int]:
    return set(range(len(model.layers)) if chosen is None else chosen)


def check_tensor_parallel(parallelism: ParallelismConfig, model: ModelCost, bitwise: bool = False) -> None:
    for name in ("tensor_parallel_attention_layers", "tensor_parallel_mlp_layers"):
        for layer in getattr(parallelism, name) or []:
            if not 0 <= layer < len(model.layers):
                raise InputError(f"parallelism.{name} names layer {layer}. Use 0 to {len(model.layers) - 1}.")
    attention, mlp = (
        [model.layers[index] for index in sorted(split_layers(chosen, model))]
        for chosen in (parallelism.tensor_parallel_attention_layers, parallelism.tensor_parallel_mlp_layers)
    )
    sizes = [size for layer in attention for size in layer.mixer.tp_sizes]
    sizes += [("MLP channels", layer.mlp_width) for layer in mlp if not layer.n_experts]
    if parallelism.expert_parallel_degree == 1 and not bitwise:  # otherwise the experts stay whole
        sizes += [("channels of an expert", layer.expert_width) for layer in mlp if layer.n_experts]
    degree = parallelism.tensor_parallel_degree
    for what, size in sizes:
        if size % degree:
            raise InputError(
                f"parallelism.tensor_parallel_degree = {degree} does not divide the model's {size} {what}. "
                f"Use {either(divisors(math.gcd(*(size for _, size in sizes))))}."
            )
    if model.vocab_size and math.ceil(model.vocab_size / degree) * (degree - 1) >= model.vocab_size:
        raise InputError(
            f"parallelism.tensor_parallel_degree = {degree} leaves a rank none of the {model.vocab_size} tokens. "
            f"Use model.vocab_size = {multiples_around(model.vocab_size, degree)[-1]}."
        )


def sequence_multiple(parallelism: ParallelismConfig) -> int:
    """Returns what must divide the sequence: each context-parallel shard is whole chunks, and TP splits it again."""
    cp, tp = parallelism.context_parallel_degree, parallelism.tensor_parallel_degree
    chunks = 2 if cp > 1 and parallelism.context_parallel_load_balancer != "none" else 1
    return cp * math.lcm(chunks, tp)


def check_sequence(seq_len: int, parallelism: ParallelismConfig) -> None:
    multiple = sequence_multiple(parallelism)
    if seq_len % multiple:
        raise InputError(
            f"training.seq_len = {seq_len} must be a multiple of {multiple} under context_parallel_degree = "
            f"{parallelism.context_parallel_degree} and tensor_parallel_degree = {parallelism.tensor_parallel_degree}. "
            f"Use {either(multiples_around(seq_len, multiple))}."
        )
