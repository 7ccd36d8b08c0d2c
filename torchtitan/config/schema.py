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
    config_file: str | None = key(
        None, "Names the TOML file, and works only as a flag. If unset, the packaged debug job runs."
    )
    dump_folder: Name = key("./outputs", "The run writes its record, profiles and checkpoints in this folder.")
    description: str = key("default job", "Labels the run in the log and in W&B.")
    device: Literal["auto", "cpu", "cuda"] = key(
        "auto", "Chooses the device to train on. `auto` uses CUDA if it is available."
    )
    print_config: bool = key(False, "Logs the resolved configuration at start-up.")
    save_config_file: str | None = key(
        None, "Also writes the resolved configuration as JSON, to this file under the dump folder."
    )
    stored_without_secrets: list[Name] = key(
        [],
        "In a stored configuration, lists the data URLs whose user, password or query was removed. A job refuses to "
        "read those.",
    )
    use_for_integration_test: bool = key(False, "Is accepted from torchtitan's older files, and has no effect.")
    plugins: list[str] = key([], "Names Python modules or files to import before the job is built.")
    custom_config_module: str = key("", "In torchtitan, names a module that adds keys of its own.")


class ProfilingConfig(Section):
    enable_profiling: bool = key(False, "Records a Chrome trace every `profile_freq` steps.")
    save_traces_folder: Name = key("profile_traces", "Traces go in this folder under the dump folder.")
    profile_freq: Count = key(10, "Sets the number of steps between traces or memory snapshots.")
    profiler_active: Count = key(
        1, "Sets the number of steps in each trace. The last of them is a multiple of `profile_freq`."
    )
    profiler_warmup: Natural = key(
        0, "The profiler runs for this many steps before each trace, and discards what it records."
    )
    enable_memory_snapshot: bool = key(False, "Dumps the allocator's state every `profile_freq` steps.")
    save_memory_snapshot_folder: Name = key(
        "memory_snapshot", "Memory snapshots go in this folder under the dump folder."
    )


class MetricsConfig(Section):
    log_freq: Count = key(10, "Sets the number of steps between reports. The first and last steps are always reported.")
    enable_tensorboard: bool = key(False, "Writes TensorBoard events.")
    save_tb_folder: Name = key("tb", "TensorBoard's events go in this folder under the dump folder.")
    enable_wandb: bool = key(False, "Reports to Weights & Biases, which needs the `wandb` extra.")
    save_for_all_ranks: bool = key(False, "Every rank writes TensorBoard events, with its own memory and timing.")
    layer_stats_freq: Natural = key(
        0, "Reports each layer's gradient, weight and update norms every so many steps. 0 turns that off."
    )
    disable_color_printing: bool = key(False, "Prints without colour, even on a terminal.")


class MoEConfig(Section):
    n_experts: Annotated[int, Field(ge=0, le=2**14)] | None = key(
        None,
        "Sets the number of routed experts in each sparse layer, or 0 for a dense model. Any key of this section that "
        "is unset takes the flavor's value.",
    )
    top_k: Size | None = key(None, "Each token goes to this many experts. In a dense family, the default is 2.")
    hidden_dim: Size | None = key(
        None, "Sets the width of one expert. In a dense family, the default is `model.ffn_hidden_dim`."
    )
    n_shared_experts: Annotated[int, Field(ge=0, le=2**14)] | None = key(
        None, "Sets the number of shared experts, which every token goes to."
    )
    shared_hidden_dim: Size | None = key(None, "Sets the width of one shared expert. The default is `hidden_dim`.")
    shared_expert_gate: bool | None = key(
        None, "Multiplies the shared experts' output by a learned sigmoid gate, with one value for each token."
    )
    first_dense_layers: Natural | None = key(None, "This many leading layers keep a dense MLP.")
    dense_layers: list[Natural] | None = key(None, "Lists further layers that keep a dense MLP.")
    score: Literal["softmax", "sigmoid"] | None = key(
        None, "Chooses the function that turns the router's logits into scores."
    )
    normalize_weights: bool | None = key(None, "Divides the scores of a token's chosen experts by their sum.")
    route_scale: Positive | None = key(None, "Multiplies the weights of a token's chosen experts.")
    n_groups: Size | None = key(
        None, "Divides the experts into this many groups, each scored by the sum of its two best experts."
    )
    top_groups: Size | None = key(None, "Limits a token's experts to this many of the best groups.")
    aux_loss_weight: NonNegative | None = key(None, "Weights each layer's load-balancing loss.")
    aux_loss_scope: Literal["sequence", "global", "pooled"] | None = key(
        None,
        "`sequence`, the default, balances each sequence. `global` balances the global batch, by the previous step's "
        "counts. `pooled` also sums those counts over the layers, as `transformers` does.",
    )
    z_loss_weight: NonNegative | None = key(
        None, "Weights each router's z-loss, which is the mean of logsumexp(logits)²."
    )
    bias_update_rate: NonNegative | None = key(None, "Each step moves an expert's bias this far towards an even load.")


class MTPConfig(Section):
    depth: Annotated[int, Field(ge=0, le=16)] | None = key(
        None,
        "Trains this many further blocks, each of which predicts one token further ahead. The default is that of the "
        "initial weights, or else 0.",
    )
    loss_weight: NonNegative | None = key(None, "Weights the mean of the depths' cross-entropies. The default is 0.1.")


class ModelConfig(Section):
    # A plugin's family adds keys. The loader lets no other name in.
    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": False})

    name: Name = key(
        "llama3", "Names the [family](models.md), such as `qwen3`. If unset, an initial checkpoint supplies it."
    )
    flavor: Name = key("debugmodel", "Names a size of that family, which supplies every size that is unset here.")
    tokenizer_path: str | None = key(
        None,
        "Names a tiktoken file, a `tokenizer.json`, or a folder with either. If unset, the packaged tokenizer is used.",
    )
    attention: Name = key(
        "auto",
        "Chooses the attention back end: `auto`, `native` (CPU), `sdpa`, `cudnn` or `flex` (both CUDA), `reference`, "
        "or a plugin's.",
    )
    linear_attention: Literal["auto", "chunked", "fla", "reference"] = key(
        "auto", "Chooses the back end of Gated DeltaNet. `auto` is `chunked`, and `fla` needs CUDA and `fla-core`."
    )
    norm_type: Literal["rmsnorm", "fused_rmsnorm", "layernorm", "np_layernorm"] = key(
        "rmsnorm",
        "Chooses the norm. `np_layernorm` has no weights. The two RMSNorm names mean the same, and both are fused.",
    )
    dim: Size | None = key(None, "Sets the model's width.")
    n_layers: Annotated[int, Field(ge=1, le=4096)] | None = key(None, "Sets the number of transformer blocks.")
    n_heads: Size | None = key(None, "Sets the number of query heads.")
    n_kv_heads: Size | None = key(None, "Sets the number of key-value heads, which must divide `n_heads`.")
    head_dim: Size | None = key(
        None, "Sets the channels per head. The default is the flavor's, or else `dim` / `n_heads`."
    )
    ffn_hidden_dim: Size | None = key(
        None, "Sets the width of the MLP. The default is the flavor's, which for a Llama follows `dim`."
    )
    vocab_size: Size | None = key(
        None, "Sets the rows of the embedding. The default is the tokenizer's size, or the flavor's if that is larger."
    )
    norm_eps: Positive = key(1e-5, "Every norm adds this to the variance. If unset, the family's value applies.")
    rope_theta: Positive | None = key(None, "Sets RoPE's base. If unset, the family's value applies.")
    rope_scaling: Literal["none", "llama3", "yarn", "linear"] | None = key(
        None, "Chooses how RoPE is scaled to a longer context. The default is the flavor's, or else `none`."
    )
    rope_factor: Annotated[float, Field(ge=1)] = key(8.0, "Sets the factor by which RoPE is scaled. Llama 3.2 has 32.")
    rope_low_freq_factor: Positive = key(
        1.0, "Under `llama3` scaling, channels with fewer rotations than this in the original length are fully scaled."
    )
    rope_high_freq_factor: Positive = key(
        4.0, "Under `llama3` scaling, channels with more rotations than this in the original length are not scaled."
    )
    rope_original_length: Size = key(8192, "Gives the length that the model was trained on before RoPE was scaled.")
    rope_beta_slow: Positive = key(1.0, "Under `yarn`, channels with fewer rotations than this are fully scaled.")
    rope_beta_fast: Positive = key(32.0, "Under `yarn`, channels with more rotations than this are not scaled.")
    rope_truncate: bool = key(
        True, "Under `yarn`, rounds the limits from `rope_beta_slow` and `rope_beta_fast` to whole channels."
    )
    rope_attention_factor: Positive | None = key(
        None, "Under `yarn`, multiplies the queries and keys. The default is 1 + 0.1 ln(`rope_factor`)."
    )
    tie_embeddings: bool = key(
        False, "Shares one matrix between the embedding and the output layer. If unset, the flavor decides."
    )
    qk_norm: Literal["none", "head", "full"] | None = key(
        None,
        "Applies an RMSNorm to the queries and keys, for each head or over the whole projection. If unset, the family "
        "decides.",
    )
    attention_bias: bool | None = key(None, "Gives attention's projections biases. If unset, the family decides.")
    sliding_window: Natural | None = key(
        None, "A query sees this many keys, its own included, or all keys if it is 0. If unset, the flavor decides."
    )
    sliding_window_layers: list[Natural] | None = key(
        None, "Lists the layers that have the sliding window. If unset, the family's pattern applies."
    )
    attention_gate: bool | None = key(
        None, "Multiplies attention's output by a learned sigmoid gate on each channel. If unset, the family decides."
    )
    attention_sinks: bool | None = key(
        None, "Gives each query head a learned logit that joins its softmax. If unset, the family decides."
    )
    value_embeddings: bool | None = key(
        None,
        "Each attention layer adds an embedding of the tokens to its values. Such a model cannot be exported.",
    )
    rope_fraction: Annotated[float, Field(gt=0, le=1)] | None = key(
        None, "RoPE rotates this share of each head's channels. If unset, the family's value applies."
    )
    linear_attention_layers: list[Natural] | None = key(
        None, "Lists the layers that have Gated DeltaNet in place of attention. If unset, the family's pattern applies."
    )
    linear_key_heads: Size | None = key(
        None, "Sets the query and key heads of Gated DeltaNet. The default is the flavor's, or else `n_heads`."
    )
    linear_value_heads: Size | None = key(
        None, "Sets its value heads, a multiple of its key heads. The default is the flavor's, or else as many."
    )
    linear_key_dim: Size | None = key(
        None, "Sets the channels of each of its key heads. The default is the flavor's, or else `head_dim`."
    )
    linear_value_dim: Size | None = key(
        None, "Sets the channels of each of its value heads. The default is the flavor's, or else `linear_key_dim`."
    )
    linear_conv_size: Annotated[int, Field(ge=1, le=64)] | None = key(
        None, "Sets how many tokens its short convolution sees. The default is 4."
    )
    linear_negative_eigenvalues: bool | None = key(
        None, "Lets its writes reach twice their usual strength. If unset, the family decides."
    )
    nope_layers: list[Natural] | None = key(
        None, "Lists the layers without RoPE. The default is every fourth in `smollm3`, and all in `olmo_hybrid`."
    )
    rope_local_theta: Positive | None = key(
        None,
        "For `gemma3` and `olmo3`, sets RoPE's base in the windowed layers. The default is 10000 in `gemma3`, and "
        "`rope_theta` in `olmo3`.",
    )
    query_pre_attn_scalar: Size | None = key(
        None,
        "For `gemma3`, attention's scores are divided by the square root of this. The default is the flavor's, or else "
        "`head_dim`.",
    )
    logit_softcap: NonNegative | None = key(
        None, "For `gemma3`, sets c in c·tanh(logits / c). If it is unset or 0, the logits are not capped."
    )
    clip_qkv: NonNegative | None = key(
        None,
        "For `olmoe`, clamps the queries, keys and values to this magnitude. If it is unset or 0, they are not "
        "clamped.",
    )
    swiglu_limit: Positive | None = key(
        None, "For `gpt_oss`, clamps the inputs of the MLP's activation at this value. The default is 7."
    )
    swiglu_alpha: Positive | None = key(
        None, "For `gpt_oss`, multiplies the gate inside its sigmoid. The default is 1.702."
    )
    q_lora_rank: Natural | None = key(None, "For `deepseek_v3`, sets the width of the queries' latent, or 0 for none.")
    kv_lora_rank: Size | None = key(None, "For `deepseek_v3`, sets the width of the latent of the keys and values.")
    qk_rope_head_dim: Size | None = key(None, "For `deepseek_v3`, sets how many channels of `head_dim` RoPE rotates.")
    v_head_dim: Size | None = key(None, "For `deepseek_v3`, sets the values' channels per head.")
    latent_norm_eps: Positive | None = key(
        None, "For `deepseek_v3`, replaces `norm_eps` in the norms of the latents. The default is 1e-6."
    )
    rope_mscale: NonNegative | None = key(
        None,
        "For `deepseek_v3` with a scaled RoPE, sets m in (1 + 0.1 m ln(`rope_factor`))², which multiplies attention's "
        "scores.",
    )
    depth_init: bool = key(True, "Scales a block's initial output weights by its own depth, not the model's.")
    parametrization: Literal["standard", "completep"] = key(
        "standard",
        "`completep` carries initial values, learning rates, weight decay and epsilon from the base, which is the "
        "model that they were tuned on, to this width and depth.",
    )
    base_dim: Size | None = key(None, "Gives the base's `dim`. The default is this model's.")
    base_n_layers: Size | None = key(None, "Gives the base's `n_layers`. The default is this model's.")
    base_n_heads: Size | None = key(
        None,
        "Gives the base's `n_heads`. By default, a size that the job sets has grown in proportion to `dim`, unless it "
        "is kept from a file whose `dim` is `base_dim`. Any other is what the same file gives at `base_dim`.",
    )
    base_head_dim: Size | None = key(
        None, "Gives the base's `head_dim`. The default is any that the job or flavor sets, or else `dim` / `n_heads`."
    )
    base_ffn_hidden_dim: Size | None = key(None, "Gives the base's `ffn_hidden_dim`, by default as for `base_n_heads`.")
    base_moe_hidden_dim: Size | None = key(None, "Gives the base's `moe.hidden_dim`, by default as for `base_n_heads`.")
    base_q_lora_rank: Size | None = key(None, "Gives the base's `q_lora_rank`, by default as for `base_n_heads`.")
    base_kv_lora_rank: Size | None = key(None, "Gives the base's `kv_lora_rank`, by default as for `base_n_heads`.")
    dropout: BelowOne = key(0.0, "Sets the dropout probability on the output of each attention and MLP.")
    converters: list[Converter] = key(
        [],
        "`quantize.linear.float8` or `float8` computes linears in float8, and `quantize.linear.mx` or `mx` in MXFP8.",
    )
    print_after_conversion: bool = key(False, "Logs the rank's modules, after float8 and parallelism are applied.")
    moe: MoEConfig = MoEConfig()
    mtp: MTPConfig = MTPConfig()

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
    match: str = key(..., "The group holds the parameters whose names match this regular expression.")
    weight_decay: NonNegative | None = key(None, "Replaces `optimizer.weight_decay` for the group.")
    lr_scale: NonNegative = key(1.0, "Multiplies the group's learning rate.")
    offload_state: bool = key(False, "Keeps the group's optimizer state in host memory.")


class MuonConfig(Section):
    momentum: BelowOne = key(0.95, "Sets the decay of the momentum.")
    nesterov: bool = key(True, "Mixes the gradient into the momentum once more before it is orthogonalised.")
    ns_steps: Annotated[int, Field(ge=1, le=99)] = key(5, "Sets the number of steps of the Newton-Schulz iteration.")
    coefficients: Annotated[
        Literal["standard", "polar_express"] | list[float], BeforeValidator(_name_or_three_numbers)
    ] = key(
        "standard",
        "Chooses the iteration's coefficients. `standard` is `torch.optim.Muon`'s, and a list gives your own a, b and "
        "c.",
    )
    precision: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "The iteration runs in this dtype. `auto` is the compute dtype."
    )


class OptimizerConfig(Section):
    name: Annotated[Name, AfterValidator(_built_in_spelling)] = key(
        "AdamW",
        "Chooses the update rule: `AdamW`; `Adam`, which adds the decay to the gradient; `Muon`; or a plugin's.",
    )
    lr: NonNegative = key(8e-4, "Sets the peak learning rate.")
    beta1: BelowOne = key(0.9, "Sets the decay of Adam's first moment.")
    beta2: BelowOne = key(0.95, "Sets the decay of Adam's second moment.")
    eps: Positive = key(1e-8, "Adam adds this to its denominator.")
    weight_decay: NonNegative = key(0.1, "Sets the weight decay of every parameter whose group has none of its own.")
    implementation: Literal["fused", "foreach", "for-loop"] = key("fused", "Chooses among PyTorch's Adam kernels.")
    early_step_in_backward: bool = key(
        False, "Updates each parameter as soon as its gradient arrives. Gradients then cannot be clipped."
    )
    groups: list[OptimizerGroupConfig] = key(
        [], "Gives other settings to the parameters whose names match. The first match wins."
    )
    muon: MuonConfig = MuonConfig()


class LrSchedulerConfig(Section):
    warmup_steps: Natural = key(200, "The learning rate rises linearly for this many steps.")
    warmup_tokens: Tokens | None = key(
        None, "Gives the warm-up in tokens, in place of `warmup_steps`. It is rounded up to a whole step."
    )
    warmup_ratio: Fraction | None = key(
        None, "Gives the warm-up as a share of the schedule, in place of `warmup_steps`, so that it follows the budget."
    )
    total_steps: Count | None = key(None, "Sets the length of the schedule. The default is `training.steps`.")
    decay_ratio: Fraction | None = key(
        None,
        "The learning rate decays over this last share of the schedule. If unset, it decays from the end of the "
        "warm-up.",
    )
    decay_steps: Natural | None = key(
        None, "The learning rate decays over this many last steps of the schedule, in place of `decay_ratio`."
    )
    rewarmup_steps: Natural | None = key(
        None,
        "A resume warms up again for this many steps if it sets this anew, or if the learning rate would more than "
        "double. The default is `warmup_steps`, and 0 never warms up again.",
    )
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", "Chooses the shape of the decay.")
    min_lr_factor: Fraction = key(0.0, "The learning rate decays to this share of `optimizer.lr`.")


class DataloaderConfig(Section):
    num_workers: Natural = key(
        0, "Each rank reads and tokenises streams in this many processes. With 0, a thread does it."
    )
    persistent_workers: bool = key(False, "Has no effect, since workers always last for the whole run.")
    pin_memory: bool = key(False, "Has no effect, since batches for a GPU are always pinned.")
    prefetch_factor: Count | None = key(None, "A stream's readers stay this many steps ahead. The default is 2.")


FimSpan = Annotated[int, Field(ge=16, le=2**18)]


class SourceConfig(Section):
    path: Name | None = key(None, "Names the source's files, as `training.dataset_path` does.")
    dataset: Name | None = key(None, "Names the source's dataset, as `training.dataset` does.")
    weight: NonNegative = key(1.0, "Sets the source's share of the samples, relative to the others. It may be 0.")
    text_field: Name | None = key(None, "Replaces `data.text_field` for this source.")
    name: Name | None = key(
        None, "Names the source in the metrics and in `phases`. The default is its dataset or its path."
    )
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype` for this source.")
    fim_rate: Fraction | None = key(None, "Replaces `data.fim_rate` for this source.")
    fim_suffix_first: Fraction | None = key(None, "Replaces `data.fim_suffix_first` for this source.")
    fim_span: FimSpan | None = key(None, "Replaces `data.fim_span` for this source.")


class DataConfig(Section):
    shuffle: bool = key(True, "Gives each epoch a new order. If false, samples come in the order of the files.")
    shuffle_buffer: Size = key(
        1000, "A stream shuffles this many documents at a time, from all of its readers together."
    )
    stream_readers: Count | None = key(
        None, "The whole job reads this many shards of a stream at once. The default is 64, or 1 without `shuffle`."
    )
    text_field: Name = key("text", "Names the field or column that holds the text.")
    messages_field: Name = key("messages", "A record with this field or column, and no text, is a conversation.")
    chat_template: Name | None = key(
        None,
        "Gives a Jinja file, a tokenizer's folder, the template itself, or `chatml`. If unset, the tokenizer's "
        "template is used.",
    )
    chat_date: Name | None = key(
        None, 'A chat template sees this date, such as `"2025-01-31"`. The default is the day on which the run began.'
    )
    special_tokens: list[Name] | None = key(
        None,
        "Lists the special tokens that text may spell. The default is all but those that give a sample its structure.",
    )
    fim_rate: Fraction = key(0.0, "This share of the training documents is rearranged for fill-in-the-middle.")
    fim_suffix_first: Fraction = key(0.5, "This share of the rearranged documents begins with the suffix.")
    fim_span: FimSpan = key(4096, "A longer document is rearranged in spans of up to this many characters.")
    fim_markers: list[Name] | None = key(
        None,
        "Names the special tokens before the prefix, the suffix and the middle, and perhaps one after the middle. The "
        "default is the tokenizer's own.",
    )
    max_lost_fraction: Fraction = key(
        0.05,
        "The share of a source's tokens that count, which may be left out before the job is refused or stops. "
        "At its default value, plain text may also lose a tail of under 2,048 tokens.",
    )
    cache_dir: Name | None = key(
        None, "Tokenised text is kept in this folder. The default is `torchtitan` in the user's cache folder."
    )
    download_cache_gb: Positive = key(
        20.0, "Each node keeps at most this many gigabytes of remote files in `cache_dir`."
    )
    document_masking: bool = key(False, "Attention and positions restart at each document.")
    streaming: bool = key(False, "Streams files of text, with no token cache. Hub datasets always stream.")
    token_dtype: TokenDtype | None = key(None, "Gives the dtype of the ids in token files that have no header.")
    keep_duplicate_files: bool = key(False, "A file counts once for each link that reaches it, and not just once.")
    skip_steps: list[Count | str] = key(
        [],
        'Lists steps, or ranges such as `"120-125"`, whose samples are skipped. They are numbered as in a run that '
        "skips none.",
    )
    sources: list[SourceConfig] = key(
        [], "Lists the sources of a mixture, in place of `training.dataset` and `dataset_path`."
    )


class TrainingConfig(Section):
    dataset: str | None = key(
        None,
        "Names the dataset: `sample`, `synthetic`, `c4`, `c4_validation`, `c4_test`, `wikipedia`, a hub id as "
        "`owner/name@revision:configuration:split`, or a plugin's. An empty string unsets it. With no `dataset_path` "
        "either, the job trains on `sample`.",
    )
    dataset_path: Name | None = key(
        None,
        "Names a file, folder, glob or URL of text or token files. With a `dataset`, it says where that dataset's "
        "files are.",
    )
    local_batch_size: Size = key(8, "One data-parallel rank holds at most this many sequences at once.")
    global_batch_size: Annotated[int, Field(ge=-1, le=2**24)] = key(
        -1,
        "Sets the sequences per step. -1 means the local size times the data-parallel degree, or a resumed run's own.",
    )
    seq_len: Size = key(2048, "Sets the tokens per sequence.")
    steps: Count = key(10000, "Sets the number of optimizer steps.")
    total_tokens: Annotated[Tokens, Field(ge=1)] | None = key(
        None, "Gives the run's length in tokens, in place of `steps`. It is rounded up to a whole step."
    )
    tokens_per_parameter: Annotated[float, Field(gt=0, le=10**9)] | None = key(
        None,
        "Gives the run's length as so many tokens for each parameter, in place of `steps`. Embeddings, all experts and "
        "frozen parameters count, a tied matrix counts once, and adapters do not.",
    )
    stop_at_step: Count | None = key(None, "Saves and stops after this step, and changes no schedule.")
    z_loss_weight: NonNegative = key(0.0, "Adds this times the mean of logsumexp(logits)² to the objective.")
    freeze: list[Name] = key([], "Parameters whose names match one of these regular expressions do not train.")
    ema_decay: Annotated[float, Field(gt=0, le=1)] | None = key(
        None,
        "Keeps a running average of the weights, which decays by this at each step. 1 gives a plain mean. If unset, no "
        "average is kept.",
    )
    ema_start_step: Count = key(1, "The weights enter the running average from this step on.")
    max_norm: NonNegative = key(1.0, "Clips the global gradient norm to this. 0 turns clipping off.")
    max_skipped_steps: Count = key(5, "Stops the run once this many steps in a row have been skipped.")
    loss_spike_sigma: Positive | None = key(
        None,
        "Skips a step whose loss is this many standard deviations above the recent mean. If unset, no spike is "
        "skipped.",
    )
    loss_spike_window: Annotated[int, Field(ge=2, le=10**5)] = key(
        50, "The recent mean covers this many kept steps. No spike is skipped until there have been that many."
    )
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "The model computes in this dtype. `auto` is the faster one on this device, or a resumed run's own."
    )
    mixed_precision_reduce: Literal["float32"] = key("float32", "Gradients are summed in this dtype.")
    dtype: Literal["float32", "bfloat16"] = key("float32", "Weights are stored in this dtype.")
    bitwise: bool = key(
        False,
        "Gives the same bits on any data-parallel, expert-parallel or pipeline layout, and any number of threads.",
    )
    bitwise_microbatch_size: Size = key(
        1, "With `bitwise`, each forward pass takes this many sequences, whose gradient is one term of an exact sum."
    )
    enable_cpu_offload: bool = key(False, "Keeps the sharded weights, gradients and optimizer state in host memory.")
    gc_freq: Count = key(50, "Sets the number of steps between garbage collections, which all ranks run together.")
    gc_debug: bool = key(
        False, "Collects garbage after every step, and logs the tensors that only reference cycles held."
    )
    dataloader: DataloaderConfig = DataloaderConfig()


class DistillationConfig(Section):
    teacher: Name | None = key(
        None,
        "Distils from this checkpoint, run's folder, Hugging Face folder or hub id, which has the job's tokenizer.",
    )
    weight: Fraction = key(0.5, "The objective is (1 - weight) * cross-entropy + weight * T² * KL(teacher ‖ student).")
    temperature: Annotated[float, Field(ge=0.01, le=100)] = key(1.0, "Divides both models' logits in the KL. It is T.")
    teacher_digest: Name | None = key(
        None, "Refuses a teacher with another digest. If unset, the teacher's own is logged and saved."
    )


class PhaseConfig(Section):
    """A later part of the run. What it leaves unset carries over from the phase before."""

    start_step: Count | None = key(None, "The phase begins with this step.")
    start_tokens: Tokens | None = key(
        None, "The phase begins once this many tokens have been trained on. It stands in place of `start_step`."
    )
    global_batch_size: Size | None = key(None, "Replaces `training.global_batch_size`.")
    local_batch_size: Size | None = key(None, "Replaces `training.local_batch_size`.")
    seq_len: Size | None = key(None, "Replaces `training.seq_len`.")
    lr_scale: NonNegative | None = key(None, "Multiplies the schedule's learning rate.")
    weights: dict[str, NonNegative] | None = key(None, "Gives new weights to the sources that it names.")


class ParallelismConfig(Section):
    data_parallel_replicate_degree: Size = key(
        1, "Sets the number of replicas. That is DDP, or HSDP if the weights are also sharded."
    )
    data_parallel_shard_degree: CountOrAuto = key(
        -1, "FSDP shards the weights over this many ranks. -1 takes the ranks that are left."
    )
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = key(
        "default",
        "Says whether gathered weights are freed between forward and backward. `default` frees them, except on one "
        "rank, in a pipeline or with `fsdp_keep_unsharded`.",
    )
    fsdp_keep_unsharded: Literal["none", "weights", "weights_and_gradients"] = key(
        "none", "FSDP keeps these unsharded between accumulation steps, so that it gathers or reduces them only once."
    )
    tensor_parallel_degree: Size = key(1, "Splits each layer over this many ranks, with sequence parallelism.")
    tensor_parallel_attention_layers: list[int] | None = key(
        None, "Lists the layers whose attention is split. The default is all of them."
    )
    tensor_parallel_mlp_layers: list[int] | None = key(
        None, "Lists the layers whose MLP is split. The default is all of them."
    )
    disable_loss_parallel: bool = key(False, "Gathers the whole logits on every tensor-parallel rank.")
    enable_async_tensor_parallel: bool = key(
        False, "Overlaps TP's collectives with matmuls. It needs CUDA and compile."
    )
    context_parallel_degree: Size = key(1, "Splits each sequence over this many ranks.")
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = key(
        "allgather", "`allgather` gathers all keys and values, and `alltoall` passes them around a ring."
    )
    context_parallel_load_balancer: Literal["headtail", "ptrr", "none"] = key(
        "headtail", "`headtail` gives each rank an early and a late chunk."
    )
    pipeline_parallel_degree: Size = key(1, "Splits the layers over this many pipeline ranks.")
    pipeline_parallel_schedule: Schedule = key(
        "1F1B", "Chooses the pipeline schedule. `PipelineScheduleMulti` means the one in the CSV file."
    )
    pipeline_parallel_schedule_csv: str = key(
        "", "Names a CSV file with a custom schedule, which has a row of actions for each rank."
    )
    pipeline_parallel_microbatches: Size | None = key(
        None, "Sets the microbatches per accumulation step. The default is the most that suit the schedule."
    )
    pipeline_parallel_microbatch_size: Size | None = key(
        None, "Sets the sequences per microbatch, in place of the number of microbatches."
    )
    pipeline_parallel_split_points: list[str] = key(
        [],
        "Says where each stage after the first starts, as `layers.N` or `layers.N.feed_forward`. If empty, the stages "
        "are balanced by cost.",
    )
    module_fqns_per_model_part: list[list[str]] | None = key(
        None, "Lists each stage's modules, in place of split points."
    )
    pipeline_parallel_layers_per_stage: Size | None = key(None, "Sets the number of stages by their size.")
    pipeline_parallel_first_stage_less_layers: Natural | None = key(
        None, "Counts the embedding as this many layers. The default is 0, or 1 with `layers_per_stage`."
    )
    pipeline_parallel_last_stage_less_layers: Natural | None = key(
        None,
        "Counts the output layer as this many layers. By default its FLOPs decide, or it is 1 with `layers_per_stage`.",
    )
    expert_parallel_degree: Size = key(1, "Divides the experts among so many of the FSDP, CP and TP ranks.")
    expert_tensor_parallel_degree: Size = key(
        1, "In torchtitan, also splits each expert over this many ranks under expert parallelism."
    )
    expert_parallel_comm_backend: Literal["standard", "deepep"] = key(
        "standard", "Chooses how tokens travel to their experts. `standard` is an all-to-all."
    )
    pipeline_parallel_expert_parallel_overlap: bool = key(
        True, "Is accepted from torchtitan's files, and has no effect."
    )
    sharding_tolerance: NonNegative = key(
        0.02, "Start-up fails if a rank holds this much more of the parameters than the layout implies."
    )


class CheckpointConfig(Section):
    enable: bool | None = key(
        None,
        "If true, the job saves at intervals and resumes from the newest good checkpoint. If unset, it saves only when "
        "it ends or is stopped, and never resumes. If false, it saves nothing.",
    )
    folder: Name = key(
        "checkpoint",
        "Checkpoints go in this folder under the dump folder. It may also be an absolute path, or a URL such as "
        "`s3://bucket/run`.",
    )
    interval: Count = key(500, "Sets the steps or seconds between saves. The last step is always saved.")
    interval_type: Literal["steps", "seconds"] = key("steps", "Gives the unit of `interval`.")
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key(
        "disabled",
        "`disabled` writes synchronously, `async` from a thread, and `async_with_pinned_mem` from a separate process.",
    )
    keep_latest_k: Natural = key(0, "Keeps only this many of the newest checkpoints. 0 keeps all.")
    load_step: CountOrAuto = key(-1, "Resumes from this step, and sets later checkpoints aside. -1 means the newest.")
    last_save_model_only: bool = key(False, "The last step's save holds only the weights.")
    export_dtype: Literal["float32", "float16", "bfloat16"] = key(
        "float32", "A last save that holds only the weights, or is a Hugging Face folder, has this dtype."
    )
    enable_first_step_checkpoint: bool = key(False, "Also saves after step 1.")
    create_seed_checkpoint: bool = key(False, "Writes the initial weights as `step-0`, and exits.")
    initial_load_path: Name | None = key(
        None, "A job with no checkpoint of its own starts from this `step-N`, Hugging Face or Meta folder, or hub id."
    )
    initial_load_model_only: bool = key(True, "Takes only the weights from `initial_load_path`.")
    initial_load_in_hf: bool = key(False, "Refuses an `initial_load_path` that is not a Hugging Face model.")
    initial_load_in_hf_quantized: bool = key(
        False, "Refuses an `initial_load_path` whose weights are not in block-scaled float8 or MXFP4."
    )
    last_save_in_hf: bool = key(False, "Makes the last save a Hugging Face folder too, in `export_dtype`.")
    exclude_from_loading: list[Literal["optimizer", "lr_scheduler", "dataloader", "train_state"]] = key(
        [], "Lists the parts of the state that start afresh when a checkpoint is loaded."
    )
    load_only: bool = key(False, "Loads a checkpoint, but never saves one.")
    enable_ft_dataloader_checkpoints: bool = key(
        True, "Under TorchFT, each replica saves its place in the data. Here it has no effect."
    )
    accept_changes: list[Literal["model", "tokenizer", "dataset", "optimizer", "teacher"]] = key(
        [],
        "Lists what may differ from the checkpoint on purpose. New weights and other data start afresh. `tokenizer` "
        "also accepts token files that another tokenizer made.",
    )
    grow_layers: Literal["append", "stack"] = key(
        "append",
        "Says how layers beyond the checkpoint's start. `append` keeps the loss, and `stack` repeats the trained ones.",
    )
    reinitialize: list[Name] = key(
        [], "Trained tensors whose names match one of these regular expressions may be discarded if they no longer fit."
    )

    @property
    def saves(self) -> bool:
        return self.enable is not False and not self.load_only


class ActivationCheckpointConfig(Section):
    mode: Literal["auto", "none", "selective", "full", "memory_budget"] = key(
        "auto",
        "Chooses what the backward pass recomputes. `auto` is the least with which the job fits, or a resumed run's "
        "own.",
    )
    selective_ac_option: str = key(
        "2",
        "A number N checkpoints every Nth block, and `op` saves only the results of costly operators. If `mode` is "
        "unset, setting this makes it `selective`.",
    )
    per_op_sac_force_recompute_mm_shapes_by_fqns: list[str] = key(
        ["moe.router.gate"],
        "Lists parts of linears' names. `op` recomputes every matmul that has the shape of one of those linears.",
    )
    memory_budget: Fraction = key(
        0.5, "In the mode `memory_budget`, the compiler may keep this share of the activations."
    )
    visualize_memory_budget_pareto: bool = key(
        False, "Plots time against memory for all budgets, into `memory_budget_pareto`. It needs the `report` extra."
    )
    preserve_rng_state: bool = key(True, "Replays a plugin's own random numbers when recomputing.")
    early_stop: bool = key(True, "Stops recomputing a block once the backward pass has all that it needs.")
    determinism_check: Literal["default", "none"] = key(
        "default",
        "`default` compares the shapes, dtypes and devices of recomputed tensors with those of the first ones.",
    )
    debug: bool = key(
        False, "If that check fails, lists the operators of both forward runs in the error. This is slow."
    )

    @model_validator(mode="before")
    @classmethod
    def _option_means_selective(cls, given: Any) -> Any:
        return {"mode": "selective", **given} if isinstance(given, dict) and "selective_ac_option" in given else given

    @property
    def recomputes(self) -> bool:
        """Whether the backward pass recomputes anything. It is false while the mode is still `auto`."""
        return self.mode not in ("auto", "none")

    @property
    def by_operator(self) -> bool:
        return self.mode == "selective" and self.selective_ac_option.lower() == "op"


class CompileConfig(Section):
    enable: BoolOrAuto = key(
        "auto", "Uses `torch.compile`. `auto` does so on CUDA, where the compiler works and changes only the rounding."
    )
    components: list[Literal["model", "loss"]] = key(["model", "loss"], "Lists what is compiled.")
    backend: Name = key("inductor", "Names the compiler's back end.")
    enable_compiled_autograd: bool = key(False, "Compiles the backward pass as a whole.")

    @property
    def is_on(self) -> bool:
        """Whether the job compiles. It is false while `enable` is still `auto`."""
        return self.enable is True

    @property
    def covers_blocks(self) -> bool:
        return self.is_on and "model" in self.components


class Float8Config(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = key(
        None, "Chooses the scaling recipe."
    )
    enable_fsdp_float8_all_gather: bool = key(False, "FSDP gathers the weights in float8.")
    precompute_float8_dynamic_scale_for_fsdp: bool = key(False, "Reduces the scales of all weights in one collective.")
    filter_fqns: list[str] = key([], "Names the linears that are not converted.")
    emulate: bool = key(False, "Emulates float8, so that it needs no float8 hardware.")
    force_recompute_fp8_weight_in_bwd: bool = key(
        False, "Is accepted from torchtitan's older files, and has no effect."
    )
    scaling_type_input: Literal["dynamic", "delayed"] = key(
        "dynamic", "Chooses how inputs are scaled. `delayed` is refused."
    )
    scaling_type_weight: Literal["dynamic", "delayed"] = key(
        "dynamic", "Chooses how weights are scaled. `delayed` is refused."
    )
    scaling_type_grad_output: Literal["dynamic", "delayed"] = key(
        "dynamic", "Chooses how gradients are scaled. `delayed` is refused."
    )


class MxLinearConfig(Section):
    recipe_name: Name = key(
        "mxfp8_cublas",
        "`mxfp8_cublas` and `mxfp8` round scales down, `mxfp8_cublas_rceil` rounds them up, and `mxfp8_emulated` "
        "emulates.",
    )
    filter_fqns: list[str] = key(["output"], "Names the linears that are not converted. The head never is.")
    mxfp8_dim1_cast_kernel_choice: Literal["triton", "cuda", "torch"] = key(
        "triton", "Chooses the kernel that casts columns."
    )
    emulate: bool = key(False, "Emulates MXFP8, so that it needs no MXFP8 hardware.")

    @property
    def is_emulated(self) -> bool:
        return self.emulate or self.recipe_name == "mxfp8_emulated"

    @property
    def rounds_up(self) -> bool:
        return self.recipe_name == "mxfp8_cublas_rceil"

    @property
    def multiple(self) -> int:
        """The number that must divide all three sizes of a matmul: a scale covers 32 values, and a Triton tile 128."""
        return 128 if self.mxfp8_dim1_cast_kernel_choice == "triton" and not self.is_emulated else 32

    def way_out(self, *sizes: int) -> str:
        """Returns a sentence of advice if another kernel would take these refused sizes, and else an empty string."""
        if any(size % 32 for size in sizes):
            return ""
        return f' Or set {MX_KEYS}.mxfp8_dim1_cast_kernel_choice = "torch", which needs only multiples of 32.'


class QuantizeLinearConfig(Section):
    float8: Float8Config = Float8Config()
    mx: MxLinearConfig = MxLinearConfig()


class Float8GroupedMMConfig(Section):
    fqns: list[str] = key([], "In torchtitan, names the experts that compute in float8.")


class MxGroupedMMConfig(Section):
    recipe_name: Literal["mxfp8"] = key("mxfp8", "In torchtitan, chooses the experts' MXFP8 recipe.")
    fqns: list[str] = key([], "In torchtitan, names the experts that compute in MXFP8.")


class QuantizeGroupedMMConfig(Section):
    float8: Float8GroupedMMConfig = Float8GroupedMMConfig()
    mx: MxGroupedMMConfig = MxGroupedMMConfig()


class QuantizeConfig(Section):
    linear: QuantizeLinearConfig = QuantizeLinearConfig()
    grouped_mm: QuantizeGroupedMMConfig = QuantizeGroupedMMConfig()


class ValidationSourceConfig(Section):
    path: Name | None = key(None, "Names the set's files, as `training.dataset_path` does.")
    dataset: Name | None = key(None, "Names the set's dataset, as `training.dataset` does.")
    name: Name | None = key(None, "Names the set in the metrics. The default is its dataset or its path.")
    text_field: Name | None = key(None, "Replaces `data.text_field` for this set.")
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype` for this set.")


class ValidationConfig(Section):
    enable: bool = key(False, "Scores held-out data during training.")
    dataset: Name | None = key(
        None,
        "Names the held-out dataset, as `training.dataset` does. If no key names held-out data, `sample` is scored.",
    )
    dataset_path: Name | None = key(None, "Names the held-out files, as `training.dataset_path` does.")
    sources: list[ValidationSourceConfig] = key([], "Lists further held-out sets, each with a loss of its own.")
    split: Annotated[float, Field(ge=0, lt=1)] = key(
        0.0, "This share of each training source's documents is held out, and never trained on."
    )
    local_batch_size: Size = key(8, "One rank scores this many sequences at once.")
    seq_len: Size | None = key(None, "Sets the tokens per sequence. The default is `training.seq_len`.")
    freq: Count = key(10, "Sets the number of steps between validations. The last step is always validated.")
    steps: CountOrAuto = key(
        -1, "Scores this many batches of training's global size from each set. -1 scores all of it."
    )
    score_ema: bool = key(True, "With `training.ema_decay`, also scores the running average of the weights.")
    prompts: list[str] = key([], "The job continues these texts and prints the results at each validation.")
    tasks: list[Name] = key(
        [], "Names log-likelihood tasks of lm-evaluation-harness, which are scored at each validation."
    )
    task_include_path: Name | None = key(None, "Names a folder of your own task files.")
    task_limit: Count | None = key(
        None, "Scores only the first so many documents of each task. If unset, all are scored."
    )
    task_num_fewshot: Natural | None = key(
        None, "Puts this many solved examples in each prompt. The default is the task's own number."
    )
    dataloader: DataloaderConfig = DataloaderConfig()


class CommConfig(Section):
    init_timeout_seconds: Seconds = key(300, "Until the first step is done, a collective may wait this long.")
    train_timeout_seconds: Seconds = key(100, "After the first step, a collective may wait this long.")
    trace_buf_size: Natural = key(20000, "NCCL's flight recorder keeps this many entries. 0 turns it off.")
    save_traces_folder: Name | None = key(
        None,
        "A stuck job's ranks write their flight records in this folder under the dump folder. By default they go "
        "beside the stacks.",
    )
    save_traces_file_prefix: str = key(
        "nccl_trace_rank_", "Each flight record's file name is this, followed by the rank."
    )
    mode: Literal["default", "fake_backend", "local_tensor"] = key(
        "default", "In torchtitan, chooses between real and simulated collectives."
    )


class MemoryEstimationConfig(Section):
    enable: bool = key(False, "Estimates the memory instead of training.")
    disable_fake_mode: bool = key(False, "Makes that estimate with real tensors.")


class FaultToleranceConfig(Section):
    enable: bool = key(False, "Keeps snapshots in host memory, and recovers from them when a rank or a node fails.")
    snapshot_interval: Count | None = key(
        None,
        "Sets the number of steps between snapshots. The default is the fewest at which their measured cost is 1% of "
        "the time.",
    )
    snapshot_folder: Name | None = key(
        None,
        "Each launcher keeps its snapshots in a folder of its own in here. The default is `/dev/shm`, which is memory.",
    )
    audit_interval: Natural = key(
        0,
        "Sets the steps between audits, in which ranks repeat each other's work to find silent corruption. 0 is never.",
    )
    node_timeout_seconds: Seconds | None = key(
        None,
        "A node whose launcher is silent for this long counts as lost. If unset, `process_group_timeout_ms` applies.",
    )
    min_nodes_timeout_seconds: Seconds = key(600, "A job with too few nodes waits this long for more, and then fails.")
    process_group: Name = key("gloo", "Snapshots travel on this back end. Only `gloo` is supported.")
    process_group_timeout_ms: Natural = key(10000, "Gives `node_timeout_seconds` in TorchFT's form.")
    replica_id: Natural = key(0, "With `group_size`, gives this launcher's `NODE_RANK`.")
    group_size: Natural = key(
        0, "Above 1, makes the job elastic with at most this many nodes, each of which is one replica."
    )
    min_replica_size: Natural = key(1, "With `group_size`, the job needs at least this many nodes.")
    semi_sync_method: str | None = key(None, "In TorchFT, chooses `local_sgd` or `diloco`.")
    sync_steps: Count = key(5, "In TorchFT, sets the number of steps between that method's synchronisations.")
    should_quantize: bool = key(False, "In TorchFT, quantizes what that method sends.")
    fragment_sync_delay: Natural = key(0, "In TorchFT, a fragment's synchronisation may run this many steps behind.")
    fragment_update_alpha: NonNegative = key(
        0.0, "In TorchFT, sets the local weights' share in a synchronised fragment."
    )

    @property
    def node_timeout(self) -> float:
        return self.node_timeout_seconds or max(1.0, self.process_group_timeout_ms / 1000)


class LoraConfig(Section):
    rank: Natural = key(0, "Above 0, trains low-rank adapters of this rank, and freezes every other parameter.")
    alpha: Positive | None = key(None, "An adapter's product is multiplied by alpha / rank. If unset, it is the rank.")
    targets: list[Name] = key(
        [],
        "Linears whose names match one of these regular expressions get an adapter. If empty, all those in the blocks "
        "do, except for the routers.",
    )
    base_path: Name | None = key(
        None, "Says where the base of a checkpoint with adapters is, if it has moved. Other weights are refused."
    )


class DebugConfig(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = key(
        None,
        "Decides the weights, the order of samples and dropout. If unset, it is chosen at random, logged and saved.",
    )
    deterministic: bool = key(False, "Uses only kernels that repeat bit for bit.")
    deterministic_warn_only: bool = key(False, "Warns where there is no deterministic kernel, instead of failing.")
    reference_kernels: bool = key(False, "Turns every fast path off.")
    moe_force_load_balance: bool = key(False, "Sends tokens to the experts in turn, whatever their scores.")


class Config(Section):
    """A whole job."""

    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = key(
        FORMAT_VERSION, "Gives the version of this file's format."
    )
    phases: list[PhaseConfig] = key([], "Lists later batch sizes, lengths, learning rates and mixtures.")
    job: JobConfig = JobConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    data: DataConfig = DataConfig()
    distillation: DistillationConfig = DistillationConfig()
    lora: LoraConfig = LoraConfig()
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
