"""Every key, with its type, range, default and meaning. The key reference is generated from these classes."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from torchtitan.config.data import Data, Dataloader, TokenDtype
from torchtitan.config.fault_tolerance import FaultTolerance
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
from torchtitan.config.optimizer import Optimizer
from torchtitan.config.quantize import MX_KEYS, Quantize

FORMAT_VERSION = 1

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


class Job(Section):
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


class Profiling(Section):
    enable_profiling: bool = key(False, "Record a Chrome trace of every `profile_freq`th step.")
    save_traces_folder: Name = key("profile_traces", "Under the dump folder.")
    profile_freq: Count = key(10, "Steps between traces or snapshots.")
    profiler_active: Count = key(1, "Steps in each trace, of which the `profile_freq`th is the last.")
    profiler_warmup: Natural = key(0, "Steps before those in which the profiler runs, but keeps nothing.")
    enable_memory_snapshot: bool = key(False, "Dump the allocator's state every `profile_freq` steps.")
    save_memory_snapshot_folder: Name = key("memory_snapshot", "Under the dump folder.")


class Metrics(Section):
    log_freq: Count = key(10, "Steps between reports. The first and last steps are always reported.")
    enable_tensorboard: bool = key(False, "Write TensorBoard events.")
    save_tb_folder: Name = key("tb", "Under the dump folder.")
    enable_wandb: bool = key(False, "Report to Weights & Biases; needs the `wandb` extra.")
    save_for_all_ranks: bool = key(False, "Every rank writes TensorBoard events, with its own memory and timing.")
    layer_stats_freq: Natural = key(0, "Steps between each layer's gradient, weight and update norms. 0: never.")
    disable_color_printing: bool = key(False, "No colour, even on a terminal.")


class MoE(Section):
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


class Model(Section):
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
    moe: MoE = MoE()

    @property
    def uses_float8(self) -> bool:
        return not {"quantize.linear.float8", "float8"}.isdisjoint(self.converters)

    @property
    def uses_mx(self) -> bool:
        return not {MX_KEYS, "mx"}.isdisjoint(self.converters)


class LrScheduler(Section):
    warmup_steps: Natural = key(200, "Steps of linear warm-up.")
    warmup_tokens: Tokens | None = key(None, "In place of `warmup_steps`, rounded up to a whole step.")
    total_steps: Count | None = key(None, "The schedule's horizon. Unset: `training.steps`.")
    decay_ratio: Fraction | None = key(None, "The share of the horizon that decays. Unset: all after the warm-up.")
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", "Shape of the decay.")
    min_lr_factor: Fraction = key(0.0, "The floor, as a share of `optimizer.lr`.")


class Training(Section):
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
    dataloader: Dataloader = Dataloader()


class Phase(Section):
    """What it leaves out carries on from the phase before."""

    start_step: Count | None = key(None, "Its first step.")
    start_tokens: Tokens | None = key(None, "In place of `start_step`: it starts once so many tokens are trained on.")
    global_batch_size: Size | None = key(None, "As `training.global_batch_size`.")
    local_batch_size: Size | None = key(None, "As `training.local_batch_size`.")
    seq_len: Size | None = key(None, "As `training.seq_len`.")
    lr_scale: NonNegative | None = key(None, "Multiplies the schedule's learning rate.")
    weights: dict[str, NonNegative] | None = key(None, "New weights for the sources that it names.")


class Parallelism(Section):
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


class Checkpoint(Section):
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


class ActivationCheckpoint(Section):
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


class Compile(Section):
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


class ValidationSource(Section):
    path: Name | None = key(None, "As `training.dataset_path`.")
    dataset: Name | None = key(None, "As `training.dataset`.")
    name: Name | None = key(None, "For the metrics. Unset: the dataset or the path.")
    text_field: Name | None = key(None, "Replaces `data.text_field`.")
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype`.")


class Validation(Section):
    enable: bool = key(False, "Score held-out data during training.")
    dataset: Name | None = key(None, "As `training.dataset`. If no key names held-out data: `sample`.")
    dataset_path: Name | None = key(None, "As `training.dataset_path`.")
    sources: list[ValidationSource] = key([], "Further held-out sets, each with a loss of its own.")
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
    dataloader: Dataloader = Dataloader()


class Comm(Section):
    init_timeout_seconds: Seconds = key(300, "How long a collective may wait, through the first step.")
    train_timeout_seconds: Seconds = key(100, "And afterwards.")
    trace_buf_size: Natural = key(20000, "Entries in NCCL's flight recorder; 0 turns it off.")
    save_traces_folder: Name | None = key(
        None, "Where a stuck job's ranks leave those entries, under the dump folder. Unset: beside their stacks."
    )
    save_traces_file_prefix: str = key("nccl_trace_rank_", "Each file's name, before the rank.")
    mode: Literal["default", "fake_backend", "local_tensor"] = key("default", "Real or simulated collectives.")


class MemoryEstimation(Section):
    enable: bool = key(False, "Estimate memory instead of training.")
    disable_fake_mode: bool = key(False, "With real tensors.")


class Debug(Section):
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
    phases: list[Phase] = key([], "Later batch sizes, lengths, learning rates and mixtures.")
    job: Job = Job()
    model: Model = Model()
    training: Training = Training()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: LrScheduler = LrScheduler()
    parallelism: Parallelism = Parallelism()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    checkpoint: Checkpoint = Checkpoint()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    compile: Compile = Compile()
    quantize: Quantize = Quantize()
    validation: Validation = Validation()
    comm: Comm = Comm()
    memory_estimation: MemoryEstimation = MemoryEstimation()
    fault_tolerance: FaultTolerance = FaultTolerance()
    debug: Debug = Debug()
