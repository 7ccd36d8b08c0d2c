"""Every key, with its type, range, default and meaning. The key reference is generated from these classes."""

import contextlib
import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from torchtitan.config.fields import (
    BelowOne,
    BoolOrAuto,
    Count,
    CountOrAuto,
    Fraction,
    Name,
    Natural,
    NonNegative,
    Positive,
    Seconds,
    Section,
    Size,
    Tokens,
    key,
)

FORMAT_VERSION = 1
MX_KEYS = "quantize.linear.mx"
MX_RECIPES = ("mxfp8_cublas", "mxfp8_cublas_rceil", "mxfp8_emulated", "mxfp8")

TokenDtype = Literal["uint16", "uint32"]
Schedule = Literal[
    "GPipe",
    "1F1B",
    "Interleaved1F1B",
    "LoopedBFS",
    "InterleavedZeroBubble",
    "ZBVZeroBubble",
    "DualPipeV",
    "PipelineScheduleMulti",
]
Converter = Literal[
    "quantize.linear.float8",
    "float8",
    "quantize.linear.mx",
    "mx",
    "quantize.grouped_mm.float8",
    "quantize.grouped_mm.mx",
]


class JobConfig(Section):
    config_file: str | None = key(None, "The TOML file; a flag only. Unset: the packaged debug job.")
    dump_folder: Name = key("./outputs", "Where the run writes.")
    description: str = key("default job", "A label for the log and W&B.")
    device: Literal["auto", "cpu", "cuda"] = key("auto", "`auto` uses CUDA if it is available.")
    print_config: bool = key(False, "Log the resolved configuration.")
    save_config_file: str | None = key(None, "Also write it as JSON to this file under the dump folder.")
    stored_without_secrets: list[Name] = key(
        [], "A stored configuration lists the data URLs that have lost a user, password or query. They are not read."
    )
    use_for_integration_test: bool = key(False, "Accepted from older files; has no effect.")
    plugins: list[str] = key([], "Python modules or files to import first.")
    custom_config_module: str = key("", "A module that adds keys of its own.")


class ProfilingConfig(Section):
    enable_profiling: bool = key(False, "Record a Chrome trace of every `profile_freq`th step.")
    save_traces_folder: Name = key("profile_traces", "Under the dump folder.")
    profile_freq: Count = key(10, "Steps between traces or snapshots.")
    profiler_active: Count = key(1, "Steps in each trace, of which the `profile_freq`th is the last.")
    profiler_warmup: Natural = key(0, "Steps before those in which the profiler runs, but keeps nothing.")
    enable_memory_snapshot: bool = key(False, "Dump the allocator's state every `profile_freq` steps.")
    save_memory_snapshot_folder: Name = key("memory_snapshot", "Under the dump folder.")


class MetricsConfig(Section):
    log_freq: Count = key(10, "Steps between reports. The first and last steps are always reported.")
    enable_tensorboard: bool = key(False, "Write TensorBoard events.")
    save_tb_folder: Name = key("tb", "Under the dump folder.")
    enable_wandb: bool = key(False, "Report to Weights & Biases; needs the `wandb` extra.")
    save_for_all_ranks: bool = key(False, "Every rank writes TensorBoard events, with its own memory and timing.")
    layer_stats_freq: Natural = key(0, "Steps between each layer's gradient, weight and update norms. 0: never.")
    disable_color_printing: bool = key(False, "No colour, even on a terminal.")


class MoEConfig(Section):
    n_experts: Annotated[int, Field(ge=0, le=2**14)] | None = key(
        None, "Routed experts in each sparse layer; 0 for a dense model. Unset, here and below: the flavor's."
    )
    top_k: Size | None = key(None, "The experts that each token goes to. In a dense family: 2.")
    hidden_dim: Size | None = key(None, "Width of one expert. In a dense family: `model.ffn_hidden_dim`.")
    n_shared_experts: Annotated[int, Field(ge=0, le=2**14)] | None = key(None, "Experts that every token goes to.")
    first_dense_layers: Natural | None = key(None, "The leading layers that keep a dense MLP.")
    dense_layers: list[Natural] | None = key(None, "Further layers that do.")
    score: Literal["softmax", "sigmoid"] | None = key(None, "Turns the router's logits into scores.")
    normalize_weights: bool | None = key(None, "Divide the scores of the chosen experts by their sum.")
    route_scale: Positive | None = key(None, "Multiplies those weights.")
    n_groups: Size | None = key(None, "Divides the experts into groups, each scored by the sum of its two best.")
    top_groups: Size | None = key(None, "The best groups, to which a token's experts are limited.")
    aux_loss_weight: NonNegative | None = key(None, "Of each layer's load-balancing loss.")
    aux_loss_scope: Literal["sequence", "global"] | None = key(
        None, "Balance each sequence, or the global batch by the previous step's counts. Unset: `sequence`."
    )
    z_loss_weight: NonNegative | None = key(None, "Of each router's z-loss, the mean of logsumexp(logits)².")
    bias_update_rate: NonNegative | None = key(None, "How far each step moves an expert's bias towards an even load.")


class ModelConfig(Section):
    # A plugin's family adds keys. The loader lets no other name in.
    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": False})

    name: Name = key(
        "llama3", "The [family](models.md), such as `qwen3`. Unset: that of the initial checkpoint, if any."
    )
    flavor: Name = key("debugmodel", "A named size of that family.")
    tokenizer_path: str | None = key(
        None, "A tiktoken file, a `tokenizer.json`, or a folder with either. Unset: the packaged tokenizer."
    )
    attention: Name = key(
        "auto", "`auto`, `native` (CPU), `sdpa`, `cudnn`, `flex` (both CUDA), `reference`, or one from a plugin."
    )
    norm_type: Literal["rmsnorm", "fused_rmsnorm", "layernorm", "np_layernorm"] = key(
        "rmsnorm", "`np_layernorm` has no weights. The two RMSNorm names mean the same, and both are fused."
    )
    dim: Size | None = key(None, "Width. Unset, here and below: the flavor's.")
    n_layers: Annotated[int, Field(ge=1, le=4096)] | None = key(None, "Transformer blocks.")
    n_heads: Size | None = key(None, "Query heads.")
    n_kv_heads: Size | None = key(None, "Key-value heads; must divide `n_heads`.")
    head_dim: Size | None = key(None, "Channels per head. Unset: the flavor's, or `dim` / `n_heads`.")
    ffn_hidden_dim: Size | None = key(None, "Width of the MLP. Unset: the flavor's, which for a Llama follows `dim`.")
    vocab_size: Size | None = key(
        None, "Rows of the embedding. Unset: the tokenizer's size, or the flavor's if that is larger."
    )
    norm_eps: Positive = key(1e-5, "Added to the variance in every norm. Unset: the family's.")
    rope_theta: Positive | None = key(None, "RoPE base. Unset: the family's.")
    rope_scaling: Literal["none", "llama3", "yarn", "linear"] | None = key(
        None, "How RoPE is scaled to a longer context. Unset: the flavor's, or `none`."
    )
    rope_factor: Annotated[float, Field(ge=1)] = key(8.0, "The RoPE scaling factor; Llama 3.2 has 32.")
    rope_low_freq_factor: Positive = key(
        1.0, "For `llama3`: channels with fewer rotations in the original length are fully scaled."
    )
    rope_high_freq_factor: Positive = key(4.0, "For `llama3`: channels with more rotations are not scaled.")
    rope_original_length: Size = key(8192, "The length that the model was trained on before the scaling.")
    rope_beta_slow: Positive = key(1.0, "For `yarn`: channels with fewer rotations are fully scaled.")
    rope_beta_fast: Positive = key(32.0, "For `yarn`: channels with more rotations are not scaled.")
    rope_truncate: bool = key(True, "For `yarn`: round those two limits to whole channels.")
    rope_attention_factor: Positive | None = key(
        None, "For `yarn`: multiplies the queries and keys. Unset: 1 + 0.1 ln(`rope_factor`)."
    )
    tie_embeddings: bool = key(
        False, "Share one matrix between the embedding and the output layer. Unset: the flavor's."
    )
    qk_norm: Literal["none", "head", "full"] | None = key(
        None, "An RMSNorm of the queries and keys, for each head or over the whole projection. Unset: the family's."
    )
    attention_bias: bool | None = key(None, "Biases on attention's projections. Unset: the family's.")
    sliding_window: Natural | None = key(
        None, "The keys that a query sees, its own included; 0 for all. Unset: the flavor's."
    )
    sliding_window_layers: list[Natural] | None = key(
        None, "The layers that have that window. Unset: the family's pattern."
    )
    nope_layers: list[Natural] | None = key(None, "For `smollm3`: the layers without RoPE. Unset: every fourth.")
    rope_local_theta: Positive | None = key(None, "For `gemma3`: the RoPE base of windowed layers. Unset: 10000.")
    query_pre_attn_scalar: Size | None = key(
        None, "For `gemma3`: scores are divided by its square root. Unset: the flavor's, or `head_dim`."
    )
    logit_softcap: NonNegative | None = key(None, "For `gemma3`: c in c·tanh(logits / c). Unset or 0: no cap.")
    clip_qkv: NonNegative | None = key(None, "For `olmoe`: clamps queries, keys and values. Unset or 0: no limit.")
    q_lora_rank: Natural | None = key(None, "For `deepseek_v3`: the width of the queries' latent; 0 for none.")
    kv_lora_rank: Size | None = key(None, "For `deepseek_v3`: the width of the latent of the keys and values.")
    qk_rope_head_dim: Size | None = key(None, "For `deepseek_v3`: the channels of `head_dim` that RoPE rotates.")
    v_head_dim: Size | None = key(None, "For `deepseek_v3`: channels per head of the values.")
    latent_norm_eps: Positive | None = key(None, "For `deepseek_v3`: the `norm_eps` of its latents. Unset: 1e-6.")
    rope_mscale: NonNegative | None = key(
        None, "For `deepseek_v3` with a scaled RoPE: m in (1 + 0.1 m ln(`rope_factor`))², which multiplies the scores."
    )
    depth_init: bool = key(True, "Scale a block's initial output weights by its own depth, not the model's.")
    dropout: BelowOne = key(0.0, "On the output of each attention and MLP. Masks depend on the layout.")
    converters: list[Converter] = key([], "The first two turn float8 linears on, and the next two MXFP8 linears.")
    print_after_conversion: bool = key(False, "Log the rank's modules, after float8 and parallelism are applied.")
    moe: MoEConfig = MoEConfig()

    @property
    def uses_float8(self) -> bool:
        return not {"quantize.linear.float8", "float8"}.isdisjoint(self.converters)

    @property
    def uses_mx(self) -> bool:
        return not {MX_KEYS, "mx"}.isdisjoint(self.converters)


def _built_in_spelling(name: str) -> str:
    return {known.lower(): known for known in ("AdamW", "Adam", "Muon")}.get(name.lower(), name)


def _name_or_three_numbers(value: Any) -> Any:
    if value in ("standard", "polar_express"):
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        items = value.strip("[] ").split(",") if isinstance(value, str) else value
        numbers = [float(item) for item in items if not isinstance(item, bool)]
        if len(numbers) == len(items) == 3 and all(map(math.isfinite, numbers)):
            return numbers
    raise PydanticCustomError("coefficients", 'should be "standard", "polar_express" or three numbers')


class OptimizerGroupConfig(Section):
    match: str = key(..., "A regular expression on the parameter's name.")
    weight_decay: NonNegative | None = key(None, "Replaces `optimizer.weight_decay`.")
    lr_scale: NonNegative = key(1.0, "Multiplies the learning rate.")
    offload_state: bool = key(False, "Keep the optimizer's state in host memory.")


class MuonConfig(Section):
    momentum: BelowOne = key(0.95, "Decay of the momentum.")
    nesterov: bool = key(True, "Mix the gradient into the momentum once more before it is orthogonalised.")
    ns_steps: Annotated[int, Field(ge=1, le=99)] = key(5, "Steps of the Newton-Schulz iteration.")
    coefficients: Annotated[
        Literal["standard", "polar_express"] | list[float], BeforeValidator(_name_or_three_numbers)
    ] = key("standard", "Of the iteration. `standard` is `torch.optim.Muon`'s; a list gives your own a, b and c.")
    precision: Literal["auto", "bfloat16", "float32"] = key("auto", "Of the iteration; `auto` is the compute dtype.")


class OptimizerConfig(Section):
    name: Annotated[Name, AfterValidator(_built_in_spelling)] = key(
        "AdamW", "`AdamW`; `Adam`, which adds the decay to the gradient; `Muon`; or a plugin's rule."
    )
    lr: NonNegative = key(8e-4, "Peak learning rate.")
    beta1: BelowOne = key(0.9, "Decay of Adam's first moment.")
    beta2: BelowOne = key(0.95, "Decay of Adam's second moment.")
    eps: Positive = key(1e-8, "Added to Adam's denominator.")
    weight_decay: NonNegative = key(0.1, "On every parameter.")
    implementation: Literal["fused", "foreach", "for-loop"] = key("fused", "Which of PyTorch's Adam kernels.")
    early_step_in_backward: bool = key(False, "Update each parameter as its gradient arrives; cannot clip.")
    groups: list[OptimizerGroupConfig] = key([], "Settings for the parameters that match; the first match wins.")
    muon: MuonConfig = MuonConfig()


class LrSchedulerConfig(Section):
    warmup_steps: Natural = key(200, "Steps of linear warm-up.")
    warmup_tokens: Tokens | None = key(None, "In place of `warmup_steps`, rounded up to a whole step.")
    total_steps: Count | None = key(None, "The schedule's horizon. Unset: `training.steps`.")
    decay_ratio: Fraction | None = key(None, "The share of the horizon that decays. Unset: all after the warm-up.")
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", "Shape of the decay.")
    min_lr_factor: Fraction = key(0.0, "The floor, as a share of `optimizer.lr`.")


class DataloaderConfig(Section):
    num_workers: Natural = key(0, "Processes that read and tokenise streams on each rank. 0: a thread does.")
    persistent_workers: bool = key(False, "Workers always last for the whole run.")
    pin_memory: bool = key(False, "Batches for a GPU are always pinned.")
    prefetch_factor: Count | None = key(None, "Steps that the readers of a stream keep ahead. Unset: 2.")


class SourceConfig(Section):
    path: Name | None = key(None, "As `training.dataset_path`.")
    dataset: Name | None = key(None, "As `training.dataset`.")
    weight: NonNegative = key(1.0, "Its share of the samples, relative to the others. It may be 0.")
    text_field: Name | None = key(None, "Replaces `data.text_field`.")
    name: Name | None = key(None, "For the metrics and for `phases`. Unset: the dataset or the path.")
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype`.")


class DataConfig(Section):
    shuffle: bool = key(True, "A new order each epoch. False: samples in the order of the files.")
    shuffle_buffer: Size = key(1000, "Documents of a streamed dataset, from all of its readers, shuffled at a time.")
    stream_readers: Count | None = key(
        None, "Shards of a stream that are read at once, in the whole job. Unset: 64, or 1 without `shuffle`."
    )
    text_field: Name = key("text", "The field or column that holds the text.")
    messages_field: Name = key("messages", "A record with this field or column, and no text, is a conversation.")
    chat_template: Name | None = key(
        None, "A file of Jinja, a tokenizer's folder, the template itself, or `chatml`. Unset: the tokenizer's."
    )
    chat_date: Name | None = key(
        None, 'The date that a chat template sees, such as `"2025-01-31"`. Unset: the day on which the run began.'
    )
    special_tokens: list[Name] | None = key(
        None, "The special tokens that text may spell. Unset: all but those that give a sample its structure."
    )
    max_lost_fraction: Fraction = key(
        0.05, "The share of a source's assistant's tokens that may be left out before the job is refused or stops."
    )
    cache_dir: Name | None = key(None, "Where tokenised text is kept. Unset: `torchtitan` in the user's cache folder.")
    download_cache_gb: Positive = key(20.0, "The most that each node keeps of remote files, in `cache_dir`.")
    document_masking: bool = key(False, "Attention and positions restart at each document.")
    streaming: bool = key(False, "Stream files of text, with no token cache. Hub datasets always stream.")
    token_dtype: TokenDtype | None = key(None, "Of the ids in token files that have no header.")
    keep_duplicate_files: bool = key(False, "A file counts once for each link that reaches it, and not just once.")
    skip_steps: list[Count | str] = key(
        [], 'Steps, or ranges such as `"120-125"`, whose samples are passed over. Numbered as in a run that skips none.'
    )
    sources: list[SourceConfig] = key([], "A mixture, in place of `training.dataset` and `dataset_path`.")


class TrainingConfig(Section):
    dataset: str | None = key(
        None,
        "`sample`, `synthetic`, `c4`, `c4_validation`, `c4_test`, `wikipedia`, a hub id as "
        "`owner/name@revision:configuration:split`, or a plugin's. Empty unsets it. With no `dataset_path` either: "
        "`sample`.",
    )
    dataset_path: Name | None = key(
        None, "A file, folder, glob or URL of text or token files. With a `dataset`: where its files are."
    )
    local_batch_size: Size = key(8, "The most sequences that one data-parallel rank holds at once.")
    global_batch_size: Annotated[int, Field(ge=-1, le=2**24)] = key(
        -1, "Sequences per step. -1: the local size times the data-parallel degree, or the checkpoint's value."
    )
    seq_len: Size = key(2048, "Tokens per sequence.")
    steps: Count = key(10000, "Optimizer steps.")
    total_tokens: Annotated[Tokens, Field(ge=1)] | None = key(None, "In place of `steps`, rounded up to a whole step.")
    z_loss_weight: NonNegative = key(0.0, "Adds this times the mean of logsumexp(logits)² to the objective.")
    ema_decay: Annotated[float, Field(gt=0, le=1)] | None = key(
        None, "Keep a running average of the weights, which decays by this at each step. 1: a plain mean. Unset: none."
    )
    ema_start_step: Count = key(1, "The first step whose weights enter that average.")
    max_norm: NonNegative = key(1.0, "Clip the global gradient norm to this; 0 turns clipping off.")
    max_skipped_steps: Count = key(5, "Stop the run once this many steps in a row have been skipped.")
    loss_spike_sigma: Positive | None = key(
        None, "Skip a step whose loss is this many standard deviations above the recent mean. Unset: never."
    )
    loss_spike_window: Annotated[int, Field(ge=2, le=10**5)] = key(
        50, "The kept steps that count as recent. The rule waits until it has seen that many."
    )
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "The dtype to compute in. `auto`: the faster one on this device, or a resumed run's own."
    )
    mixed_precision_reduce: Literal["float32"] = key("float32", "The dtype in which gradients are summed.")
    dtype: Literal["float32", "bfloat16"] = key("float32", "The dtype in which weights are stored.")
    enable_cpu_offload: bool = key(False, "Keep sharded state in host memory.")
    gc_freq: Count = key(50, "Steps between garbage collections, which all ranks run together.")
    gc_debug: bool = key(False, "Collect after every step, and log the tensors that only reference cycles held.")
    dataloader: DataloaderConfig = DataloaderConfig()


class PhaseConfig(Section):
    """What it leaves out carries on from the phase before."""

    start_step: Count | None = key(None, "Its first step.")
    start_tokens: Tokens | None = key(None, "In place of `start_step`: it starts once so many tokens are trained on.")
    global_batch_size: Size | None = key(None, "As `training.global_batch_size`.")
    local_batch_size: Size | None = key(None, "As `training.local_batch_size`.")
    seq_len: Size | None = key(None, "As `training.seq_len`.")
    lr_scale: NonNegative | None = key(None, "Multiplies the schedule's learning rate.")
    weights: dict[str, NonNegative] | None = key(None, "New weights for the sources that it names.")


class ParallelismConfig(Section):
    data_parallel_replicate_degree: Size = key(1, "Replicas: DDP, or HSDP together with sharding.")
    data_parallel_shard_degree: CountOrAuto = key(-1, "FSDP. -1 takes the ranks that are left.")
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = key(
        "default",
        "Free gathered weights between forward and backward. `default`: yes, except on one rank, in a pipeline or "
        "with `fsdp_keep_unsharded`.",
    )
    fsdp_keep_unsharded: Literal["none", "weights", "weights_and_gradients"] = key(
        "none", "What FSDP keeps unsharded between accumulation steps, to gather or reduce it only once."
    )
    tensor_parallel_degree: Size = key(1, "Tensor parallelism, with sequence parallelism.")
    tensor_parallel_attention_layers: list[int] | None = key(None, "Layers whose attention is split. Unset: all.")
    tensor_parallel_mlp_layers: list[int] | None = key(None, "Layers whose MLP is split. Unset: all.")
    disable_loss_parallel: bool = key(False, "Gather whole logits on every tensor-parallel rank.")
    enable_async_tensor_parallel: bool = key(False, "Overlap TP collectives with matmuls; needs CUDA and compile.")
    context_parallel_degree: Size = key(1, "Split each sequence.")
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = key(
        "allgather", "Gather all keys and values, or pass them around a ring."
    )
    context_parallel_load_balancer: Literal["headtail", "ptrr", "none"] = key(
        "headtail", "`headtail` gives each rank an early and a late chunk."
    )
    pipeline_parallel_degree: Size = key(1, "Pipeline ranks.")
    pipeline_parallel_schedule: Schedule = key("1F1B", "`PipelineScheduleMulti` means the CSV schedule.")
    pipeline_parallel_schedule_csv: str = key("", "A custom schedule: a CSV file with a row of actions per rank.")
    pipeline_parallel_microbatches: Size | None = key(
        None, "Per accumulation step. Unset: the most that suit the schedule."
    )
    pipeline_parallel_microbatch_size: Size | None = key(None, "Sequences per microbatch, in place of their number.")
    pipeline_parallel_split_points: list[str] = key(
        [], "Where each later stage starts: `layers.N` or `layers.N.feed_forward`. Empty: balanced by cost."
    )
    module_fqns_per_model_part: list[list[str]] | None = key(
        None, "Each stage's modules; an alternative to split points."
    )
    pipeline_parallel_layers_per_stage: Size | None = key(None, "Sets the number of stages by their size.")
    pipeline_parallel_first_stage_less_layers: Natural | None = key(
        None, "The embedding's cost, in layers. Unset: 0, or 1 with `layers_per_stage`."
    )
    pipeline_parallel_last_stage_less_layers: Natural | None = key(
        None, "The output's cost, in layers. Unset: by its FLOPs, or 1 with `layers_per_stage`."
    )
    expert_parallel_degree: Size = key(1, "Divides the experts among so many of the FSDP, CP and TP ranks.")
    expert_tensor_parallel_degree: Size = key(1, "Would split each of those experts too.")
    expert_parallel_comm_backend: Literal["standard", "deepep"] = key("standard", "`standard` is an all-to-all.")
    pipeline_parallel_expert_parallel_overlap: bool = key(True, "Accepted from torchtitan's files; has no effect.")
    sharding_tolerance: NonNegative = key(
        0.02, "Start-up fails if a rank holds this much more of the parameters than the layout implies."
    )


class CheckpointConfig(Section):
    enable: bool | None = key(
        None,
        "`true`: save at intervals, and resume from the newest good checkpoint. Unset: save only when the job ends or "
        "is stopped, and never resume. `false`: save nothing.",
    )
    folder: Name = key("checkpoint", "Under the dump folder; or an absolute path, or a URL such as `s3://bucket/run`.")
    interval: Count = key(500, "Steps or seconds between saves. The last step is always saved.")
    interval_type: Literal["steps", "seconds"] = key("steps", "The unit of `interval`.")
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key(
        "disabled", "Write synchronously, from a thread, or from a separate process."
    )
    keep_latest_k: Natural = key(0, "How many checkpoints to keep; 0 keeps all.")
    load_step: CountOrAuto = key(-1, "Resume from this step, setting later ones aside. -1: the newest.")
    last_save_model_only: bool = key(False, "The last step's save holds only the weights.")
    export_dtype: Literal["float32", "float16", "bfloat16"] = key("float32", "The dtype of that weights-only save.")
    enable_first_step_checkpoint: bool = key(False, "Also save step 1.")
    create_seed_checkpoint: bool = key(False, "Write the initial weights as `step-0` and exit.")
    initial_load_path: Name | None = key(
        None, "A `step-N`, Hugging Face or Meta folder, or a hub id, to start from when the job has no checkpoint."
    )
    initial_load_model_only: bool = key(True, "Take only its weights.")
    initial_load_in_hf: bool = key(False, "Insist that it is a Hugging Face model.")
    initial_load_in_hf_quantized: bool = key(False, "Insist that its weights are in block-scaled float8.")
    last_save_in_hf: bool = key(False, "Make the last save a Hugging Face folder too, in `export_dtype`.")
    exclude_from_loading: list[Literal["optimizer", "lr_scheduler", "dataloader", "train_state"]] = key(
        [], "State that starts afresh on a load."
    )
    load_only: bool = key(False, "Load, but never save.")
    enable_ft_dataloader_checkpoints: bool = key(True, "Under TorchFT, each replica saves its place in the data.")
    accept_changes: list[Literal["model", "tokenizer", "dataset", "optimizer"]] = key(
        [],
        "What may differ from the checkpoint on purpose. New weights and other data start afresh. "
        "`tokenizer` also accepts token files that another one made.",
    )
    reinitialize: list[Name] = key(
        [], "Regular expressions for the checkpoint's trained tensors that may be discarded if they no longer fit."
    )

    @property
    def saves(self) -> bool:
        return self.enable is not False and not self.load_only


class ActivationCheckpointConfig(Section):
    mode: Literal["auto", "none", "selective", "full", "memory_budget"] = key(
        "auto", "What backward recomputes. `auto`: the least with which the job fits, or a resumed run's own."
    )
    selective_ac_option: str = key(
        "2",
        "`N` checkpoints every Nth block; `op` saves only the costly ops' results. With `mode` unset, setting it means "
        "`selective`.",
    )
    per_op_sac_force_recompute_mm_shapes_by_fqns: list[str] = key(
        ["moe.router.gate"], "Parts of linears' names. `op` never keeps a matmul of the same shape as one of them."
    )
    memory_budget: Fraction = key(0.5, "The share of activations that the compiler may keep.")
    visualize_memory_budget_pareto: bool = key(
        False, "Plot time against memory for all budgets, into `memory_budget_pareto`; needs the `report` extra."
    )
    preserve_rng_state: bool = key(True, "Replay the same dropout masks when recomputing.")
    early_stop: bool = key(True, "Stop recomputing a block once backward has all that it needs.")
    determinism_check: Literal["default", "none"] = key(
        "default", "Compare the shapes, dtypes and devices of recomputed tensors with the first ones."
    )
    debug: bool = key(False, "If they differ, list the operators of both forward runs in the error. Slow.")

    @model_validator(mode="before")
    @classmethod
    def _option_means_selective(cls, given: Any) -> Any:
        return {"mode": "selective", **given} if isinstance(given, dict) and "selective_ac_option" in given else given

    @property
    def recomputes(self) -> bool:
        """False while the mode is still `auto`."""
        return self.mode not in ("auto", "none")

    @property
    def by_operator(self) -> bool:
        return self.mode == "selective" and self.selective_ac_option.lower() == "op"


class CompileConfig(Section):
    enable: BoolOrAuto = key(
        "auto", "Use `torch.compile`. `auto`: on CUDA where the compiler works and changes only the rounding."
    )
    components: list[Literal["model", "loss"]] = key(["model", "loss"], "What to compile.")
    backend: Name = key("inductor", "The compiler back end.")
    enable_compiled_autograd: bool = key(False, "Compile the backward pass as a whole.")

    @property
    def is_on(self) -> bool:
        """False while `enable` is still `auto`."""
        return self.enable is True

    @property
    def covers_blocks(self) -> bool:
        return self.is_on and "model" in self.components


class Float8Config(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = key(None, "The scaling recipe.")
    enable_fsdp_float8_all_gather: bool = key(False, "Gather weights in float8.")
    precompute_float8_dynamic_scale_for_fsdp: bool = key(False, "Reduce all scales at once.")
    filter_fqns: list[str] = key([], "Linears to leave out.")
    emulate: bool = key(False, "Without float8 hardware.")
    force_recompute_fp8_weight_in_bwd: bool = key(False, "Accepted from older files; has no effect.")
    scaling_type_input: Literal["dynamic", "delayed"] = key("dynamic", "How inputs are scaled. `delayed` is refused.")
    scaling_type_weight: Literal["dynamic", "delayed"] = key("dynamic", "How weights are scaled. `delayed` is refused.")
    scaling_type_grad_output: Literal["dynamic", "delayed"] = key(
        "dynamic", "How gradients are scaled. `delayed` is refused."
    )


class MxLinearConfig(Section):
    recipe_name: Name = key(
        "mxfp8_cublas",
        "`mxfp8_cublas` or `mxfp8`, which round scales down; `mxfp8_cublas_rceil`, up; or `mxfp8_emulated`.",
    )
    filter_fqns: list[str] = key(["output"], "Linears to leave out. The head always is.")
    mxfp8_dim1_cast_kernel_choice: Literal["triton", "cuda", "torch"] = key("triton", "The kernel that casts columns.")
    emulate: bool = key(False, "Without MXFP8 hardware.")

    @property
    def is_emulated(self) -> bool:
        return self.emulate or self.recipe_name == "mxfp8_emulated"

    @property
    def rounds_up(self) -> bool:
        return self.recipe_name == "mxfp8_cublas_rceil"

    @property
    def multiple(self) -> int:
        """It must divide all three sizes of a matmul: a scale covers 32 values, and a Triton tile covers 128."""
        return 128 if self.mxfp8_dim1_cast_kernel_choice == "triton" and not self.is_emulated else 32

    def way_out(self, *sizes: int) -> str:
        """A further sentence of advice, for refused sizes that another kernel would take."""
        if any(size % 32 for size in sizes):
            return ""
        return f' Or set {MX_KEYS}.mxfp8_dim1_cast_kernel_choice = "torch", which needs only multiples of 32.'


class QuantizeLinearConfig(Section):
    float8: Float8Config = Float8Config()
    mx: MxLinearConfig = MxLinearConfig()


class Float8GroupedMMConfig(Section):
    fqns: list[str] = key([], "Experts to compute in float8.")


class MxGroupedMMConfig(Section):
    recipe_name: Literal["mxfp8"] = key("mxfp8", "The MXFP8 recipe.")
    fqns: list[str] = key([], "Experts to compute in MXFP8.")


class QuantizeGroupedMMConfig(Section):
    float8: Float8GroupedMMConfig = Float8GroupedMMConfig()
    mx: MxGroupedMMConfig = MxGroupedMMConfig()


class QuantizeConfig(Section):
    linear: QuantizeLinearConfig = QuantizeLinearConfig()
    grouped_mm: QuantizeGroupedMMConfig = QuantizeGroupedMMConfig()


class ValidationSourceConfig(Section):
    path: Name | None = key(None, "As `training.dataset_path`.")
    dataset: Name | None = key(None, "As `training.dataset`.")
    name: Name | None = key(None, "For the metrics. Unset: the dataset or the path.")
    text_field: Name | None = key(None, "Replaces `data.text_field`.")
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype`.")


class ValidationConfig(Section):
    enable: bool = key(False, "Score held-out data during training.")
    dataset: Name | None = key(None, "As `training.dataset`. If no key names held-out data: `sample`.")
    dataset_path: Name | None = key(None, "As `training.dataset_path`.")
    sources: list[ValidationSourceConfig] = key([], "Further held-out sets, each with a loss of its own.")
    split: Annotated[float, Field(ge=0, lt=1)] = key(
        0.0, "The share of each training source's documents that is held out, and never trained on."
    )
    local_batch_size: Size = key(8, "Sequences per rank at once.")
    seq_len: Size | None = key(None, "Tokens per sequence. Unset: `training.seq_len`.")
    freq: Count = key(10, "Steps between validations. The last step is always validated.")
    steps: CountOrAuto = key(-1, "How many batches of training's global size to score of each set; -1 is all.")
    score_ema: bool = key(True, "With `training.ema_decay`, also score the running average of the weights.")
    prompts: list[str] = key([], "Texts that the job continues and prints at each validation.")
    tasks: list[Name] = key([], "Log-likelihood tasks of lm-evaluation-harness, scored at each validation.")
    task_include_path: Name | None = key(None, "A folder of your own task files.")
    task_limit: Count | None = key(None, "Score only the first so many documents of each task. Unset: all.")
    task_num_fewshot: Natural | None = key(None, "Solved examples in each prompt. Unset: the task's own number.")
    dataloader: DataloaderConfig = DataloaderConfig()


class CommConfig(Section):
    init_timeout_seconds: Seconds = key(300, "How long a collective may wait, through the first step.")
    train_timeout_seconds: Seconds = key(100, "And afterwards.")
    trace_buf_size: Natural = key(20000, "Entries in NCCL's flight recorder; 0 turns it off.")
    save_traces_folder: Name | None = key(
        None, "Where a stuck job's ranks leave those entries, under the dump folder. Unset: beside their stacks."
    )
    save_traces_file_prefix: str = key("nccl_trace_rank_", "Each file's name, before the rank.")
    mode: Literal["default", "fake_backend", "local_tensor"] = key("default", "Real or simulated collectives.")


class MemoryEstimationConfig(Section):
    enable: bool = key(False, "Estimate memory instead of training.")
    disable_fake_mode: bool = key(False, "With real tensors.")


class FaultToleranceConfig(Section):
    enable: bool = key(False, "Keep snapshots in host memory, and recover from them when a rank or a node fails.")
    snapshot_interval: Count | None = key(
        None, "Steps between snapshots. Unset: the fewest at which their measured cost is 1% of the time."
    )
    snapshot_folder: Name | None = key(
        None, "Each launcher keeps its snapshots in a folder of its own in here. Unset: `/dev/shm`, which is memory."
    )
    node_timeout_seconds: Seconds | None = key(
        None, "A node whose launcher is silent for this long counts as lost. Unset: `process_group_timeout_ms`."
    )
    min_nodes_timeout_seconds: Seconds = key(600, "How long a job with too few nodes waits for more, before it fails.")
    process_group: Name = key("gloo", "The back end on which snapshots travel. Only `gloo` is supported.")
    process_group_timeout_ms: Natural = key(10000, "TorchFT's form of `node_timeout_seconds`.")
    replica_id: Natural = key(0, "With `group_size`, this launcher's `NODE_RANK`.")
    group_size: Natural = key(0, "Above 1, the most nodes of an elastic job in which each node is one replica.")
    min_replica_size: Natural = key(1, "With `group_size`, the fewest nodes.")
    semi_sync_method: str | None = key(None, "`local_sgd` or `diloco`.")
    sync_steps: Count = key(5, "Steps between that method's synchronisations.")
    should_quantize: bool = key(False, "Quantize what it sends.")
    fragment_sync_delay: Natural = key(0, "Steps for which a fragment's synchronisation may run behind.")
    fragment_update_alpha: NonNegative = key(0.0, "The local weights' share in a synchronised fragment.")

    @property
    def node_timeout(self) -> float:
        return self.node_timeout_seconds or max(1.0, self.process_group_timeout_ms / 1000)


class DebugConfig(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = key(
        None, "Decides the weights, the order of samples and dropout. Unset: chosen at random, logged and saved."
    )
    deterministic: bool = key(False, "Use only kernels that repeat bit for bit.")
    deterministic_warn_only: bool = key(False, "Warn where there is no such kernel, instead of failing.")
    reference_kernels: bool = key(False, "Turn every fast path off.")
    moe_force_load_balance: bool = key(False, "Send tokens to the experts in turn, whatever their scores.")


class Config(Section):
    """A whole job."""

    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = key(FORMAT_VERSION, "Of this file.")
    phases: list[PhaseConfig] = key([], "Later batch sizes, lengths, learning rates and mixtures.")
    job: JobConfig = JobConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lr_scheduler: LrSchedulerConfig = LrSchedulerConfig()
    parallelism: ParallelismConfig = ParallelismConfig()
    activation_checkpoint: ActivationCheckpointConfig = ActivationCheckpointConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    metrics: MetricsConfig = MetricsConfig()
    profiling: ProfilingConfig = ProfilingConfig()
    compile: CompileConfig = CompileConfig()
    quantize: QuantizeConfig = QuantizeConfig()
    validation: ValidationConfig = ValidationConfig()
    comm: CommConfig = CommConfig()
    memory_estimation: MemoryEstimationConfig = MemoryEstimationConfig()
    fault_tolerance: FaultToleranceConfig = FaultToleranceConfig()
    debug: DebugConfig = DebugConfig()
