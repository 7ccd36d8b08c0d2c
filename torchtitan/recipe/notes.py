"""Notes for the user on settings that are valid, but do less than they seem to for this model and layout."""

from typing import TYPE_CHECKING

from torchtitan.config.keys import replace
from torchtitan.config.support import absent_default_tokenizer, idle_notes
from torchtitan.data.fim.settings import fim_notes
from torchtitan.data.spec import held_out_sources, training_sources
from torchtitan.layout.pipeline import TABLE
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import replaces_built_in
from torchtitan.models.resolve import vocabulary_note
from torchtitan.recipe.checks import FLOAT8
from torchtitan.recipe.freezing import freezing_notes
from torchtitan.recipe.parametrization import parametrization_notes
from torchtitan.recipe.schedule import schedule_notes

if TYPE_CHECKING:
    from torchtitan.recipe.resolve import Recipe


def job_notes(recipe: "Recipe") -> list[str]:
    config = recipe.config
    # The scaling may come from a checkpoint.
    notes = idle_notes(replace(config, {"model.rope_scaling": recipe.shape.rope_scaling}), recipe.cost.is_sparse)
    if isinstance(recipe.shape, DecoderShape):
        notes += recipe.shape.notes()
        if not config.model.depth_init and all(layer.post_norm for layer in recipe.shape.spec.layers):
            notes.append("model.depth_init: no effect, since a norm follows each branch.")
    if config.model.linear_attention != "auto" and not recipe.description.gated_deltas:
        notes.append("model.linear_attention: no effect, since no layer has Gated DeltaNet.")
    notes += parametrization_notes(recipe.shape)
    if replaces_built_in(recipe.shape.family):
        notes.append(f"a plugin has registered {recipe.shape.family}, and replaces the built-in family of that name.")
    notes += filter(None, (absent_default_tokenizer(config), vocabulary_note(config.model, recipe.shape)))
    trains_on_other_text = any(source.name != "sample" for source in training_sources(config))
    if config.validation.enable and trains_on_other_text and not held_out_sources(config):
        notes.append("validation scores `sample`, Python's documentation. Set validation.dataset_path for yours.")
    if config.validation.split and not config.validation.enable:
        notes.append("validation.split holds documents out, but they are scored only with validation.enable.")
    if config.optimizer.early_step_in_backward:
        notes.append(
            "optimizer.early_step_in_backward cannot clip gradients: training.max_norm has no effect, and no "
            "gradient norm is reported."
        )
    if config.training.bitwise and recipe.batch_follows_ranks:
        notes.append(
            "training.global_batch_size is unset, so the batch follows the number of ranks, and another number trains "
            f"another run. Set it to {recipe.batch.global_size} for the same bits on any number."
        )
    notes += freezing_notes(config, recipe.description) + _fsdp_notes(recipe)
    notes += fim_notes(config, recipe.max_seq_len)
    if config.model.uses_float8:
        notes += _float8_notes(recipe)
    if config.model.uses_mx:
        notes += _mx_notes(recipe)
    return (
        notes
        + _pipeline_notes(recipe)
        + _phase_notes(recipe)
        + (_expert_notes(recipe) if recipe.cost.is_sparse else [])
    )


def _fsdp_notes(recipe: "Recipe") -> list[str]:
    parallelism, notes = recipe.config.parallelism, []
    frees_casts = recipe.layout.ranks == 1 and parallelism.fsdp_reshard_after_forward == "always"
    if frees_casts and recipe.config.training.mixed_precision_param != "float32":
        notes.append("parallelism.fsdp_reshard_after_forward: on one rank, it only frees the bfloat16 weights.")
    elif recipe.layout.dp_shard * recipe.layout.cp == 1 and parallelism.fsdp_reshard_after_forward != "default":
        notes.append("parallelism.fsdp_reshard_after_forward: little effect, since no weight is sharded by FSDP.")
    # A bitwise pipeline would reduce after each microbatch.
    spares_reductions = (
        recipe.pipeline and recipe.config.training.bitwise and "gradients" in parallelism.fsdp_keep_unsharded
    )
    if parallelism.fsdp_keep_unsharded != "none" and not (recipe.accumulates or spares_reductions):
        notes.append("parallelism.fsdp_keep_unsharded: no effect, since a step has one accumulation step.")
    elif parallelism.fsdp_keep_unsharded != "none" and recipe.layout.dp_shard * recipe.layout.cp == 1:
        notes.append("parallelism.fsdp_keep_unsharded: little effect, since no weight is sharded by FSDP.")
    return notes


def _pipeline_notes(recipe: "Recipe") -> list[str]:
    parallelism, notes = recipe.config.parallelism, []
    if recipe.pipeline and recipe.pipeline.table and parallelism.pipeline_parallel_schedule not in (TABLE, "1F1B"):
        notes.append("parallelism.pipeline_parallel_schedule: no effect, since the CSV schedule replaces it.")
    if recipe.pipeline and recipe.pipeline.splits_backward and not recipe.split_backward:
        advice = 'Set activation_checkpoint.mode = "none", without compile, to split them.'
        if recipe.config.training.bitwise:
            advice = "training.bitwise never splits them."
        notes.append(
            f"{recipe.pipeline.schedule} computes weight gradients together with input gradients here, which leaves "
            f"some bubble. {'Only a dense model can split them.' if recipe.cost.is_sparse else advice}"
        )
    return notes


def _phase_notes(recipe: "Recipe") -> list[str]:
    config = recipe.config
    notes = schedule_notes(config, recipe.timeline)
    for index, (given, phase) in enumerate(zip(config.phases[::-1], recipe.phases[::-1], strict=False), 1):
        share = phase.batch.longest_share
        if (given.local_batch_size or 0) > share and not (given.global_batch_size or config.training.bitwise):
            notes.append(
                f"phases[{len(config.phases) - index}].local_batch_size is only a limit, and a rank's share of the "
                f"step stays {share}. To grow the batch, set global_batch_size there."
            )
    return notes


def _expert_notes(recipe: "Recipe") -> list[str]:
    config, shape, notes = recipe.config, recipe.shape, []
    if config.debug.moe_force_load_balance:
        notes.append("debug.moe_force_load_balance overrides the router, so the result depends on the layout.")
    if config.model.ffn_hidden_dim and all(
        layer.n_experts and layer.expert_width != shape.ffn_hidden_dim for layer in recipe.cost.layers
    ):
        notes.append("model.ffn_hidden_dim: no effect, since every layer has experts of model.moe.hidden_dim.")
    are_whole = recipe.layout.ep > 1 or (config.training.bitwise and recipe.cost.is_sparse)
    if are_whole and recipe.layout.tp > 1 and config.parallelism.tensor_parallel_mlp_layers is not None:
        cause = "expert parallelism" if recipe.layout.ep > 1 else "training.bitwise"
        notes.append(f"parallelism.tensor_parallel_mlp_layers: no effect on sparse layers under {cause}.")
    is_longer = recipe.max_seq_len > shape.rope_original_length
    if is_longer and hasattr(shape, "rope_mscale") and config.model.rope_scaling is None:
        notes.append(
            f"beyond {shape.rope_original_length} tokens, PyTorch's torchtitan turns YaRN on for this family. Here "
            'only model.rope_scaling = "yarn" does.'
        )
    return notes


def _mx_notes(recipe: "Recipe") -> list[str]:
    mx, notes = recipe.config.quantize.linear.mx, []
    if "output" not in mx.filter_fqns:
        notes.append("quantize.linear.mx.filter_fqns does not name the head, but the head is never in MXFP8.")
    if not mx.is_emulated and recipe.config.compile.enable is False:
        notes.append("MXFP8 is slower than bfloat16 unless its casts are fused. Set compile.enable = true.")
    return notes


def _float8_notes(recipe: "Recipe") -> list[str]:
    float8, notes = recipe.config.quantize.linear.float8, []
    if float8.enable_fsdp_float8_all_gather and recipe.layout.dp_shard * recipe.layout.cp == 1:
        notes.append(f"{FLOAT8}.enable_fsdp_float8_all_gather: no effect, since no weight is sharded by FSDP.")
    if float8.precompute_float8_dynamic_scale_for_fsdp and not float8.enable_fsdp_float8_all_gather:
        notes.append(
            f"{FLOAT8}.precompute_float8_dynamic_scale_for_fsdp: no effect, since no weight is gathered in float8."
        )
    if not float8.emulate and recipe.config.compile.enable is False:
        notes.append("float8 is slower than bfloat16 unless its casts are fused. Set compile.enable = true.")
    return notes
