"""Writes a checkpoint's adapters as a folder that `peft` loads onto the base's `transformers` model."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchtitan.checkpoint.interop.export import Writing, export_marks
from torchtitan.checkpoint.interop.hf_layout import assemble
from torchtitan.checkpoint.interop.hf_names import HFTensor, hf_tensors
from torchtitan.checkpoint.state import Adapters
from torchtitan.checkpoint.tensors import TensorSource, read_whole
from torchtitan.models.architecture import Architecture
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.lora import adapter_names
from torchtitan.models.specs.params import Params

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class _InMemory:
    """Holds the names of a sparse layer as `transformers` loads it: always as `mlp`, with the experts stacked."""

    def __contains__(self, name: object) -> bool:
        return bool(re.search(r"\.mlp\.(?!experts\.\d)", str(name)))


@dataclass(frozen=True)
class _Target:
    """One matrix of theirs. If it fuses several of ours, their adapters become one whose rank is the sum of theirs."""

    name: str
    parts: Mapping[str, HFTensor]  # our matrices in it, with their places
    adapted: tuple[str, ...]  # those of them that have an adapter
    is_parameter: bool  # whether it is not the weight of an `nn.Linear`, so that `peft` must name the tensor

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def key(self) -> str:
        """What `peft`'s configuration calls it."""
        return self.name if self.is_parameter else self.module

    def factor_a(self, source: TensorSource) -> Tensor:
        """Returns [experts * rank, inputs]."""
        return torch.cat([read_whole(source, adapter_names(name).a) for name in self.adapted], -2).flatten(0, -2)

    def factor_b(self, source: TensorSource, params: Params) -> Tensor:
        """Returns [outputs, rank * experts], with the rows in their order. Each adapter has columns of its own."""
        factors = {name: read_whole(source, adapter_names(name).b) for name in self.adapted}
        like, blocks = factors[self.adapted[0]], []
        for name in self.parts:
            zeros = like.new_zeros(*params[name].shape[:-1], like.size(-1))
            block = torch.cat([factors[name] if name == other else zeros for other in self.adapted], -1)
            blocks.append(block.permute(1, 2, 0).flatten(1) if block.ndim == 3 else block)
        return assemble([theirs._replace(transposed=False) for theirs in self.parts.values()], blocks)


class AdapterExport:
    def __init__(
        self,
        adapters: Adapters,
        spec: DecoderSpec,
        architecture: Architecture,
        latent_pairs_halves: bool,
        dtype: torch.dtype | None,
        base: Mapping[str, Any],
        tokenizer: Mapping[str, str],
    ) -> None:
        """`base` has the fields that name the base model. Adapters of matrices that `spec` lacks are left out."""
        self._adapters, self._dtype, self._base, self._tokenizer = adapters, dtype, base, tokenizer
        self._params = spec.tensors(with_tied=True)
        places = hf_tensors(replace(spec, tie_embeddings=False), architecture, _InMemory(), latent_pairs_halves)
        fused: dict[str, dict[str, HFTensor]] = {}
        for name, (theirs, *_) in places.items():
            fused.setdefault(theirs.name, {})[name] = theirs
        self._targets = []
        for name, parts in fused.items():
            if adapted := tuple(part for part in parts if part in adapters.weights):
                is_parameter = self._params[adapted[0]].routed or adapted[0].endswith(".router.gate.weight")
                self._targets.append(_Target(name, parts, adapted, is_parameter))

    def readers(self, source: TensorSource) -> dict[str, Callable[[], Tensor]]:
        """Returns, for each tensor of the folder, a function that reads it in its stored dtype."""
        readers: dict[str, Callable[[], Tensor]] = {}
        for at, target in enumerate(self._targets):
            # Each further parameter of a module wraps the earlier ones, in the order in which the module has them.
            later = sum(other.module == target.module for other in self._targets[at + 1 :])
            stem = f"base_model.model.{target.module}{'.base_layer' * later}"
            readers[f"{stem}.lora_A.weight"] = functools.partial(target.factor_a, source)
            readers[f"{stem}.lora_B.weight"] = functools.partial(target.factor_b, source, self._params)
        return readers

    def _config(self) -> dict[str, Any]:
        rank, alpha = self._adapters.rank, self._adapters.alpha
        joined = {re.escape(each.key): len(each.adapted) for each in self._targets if len(each.adapted) > 1}
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            **self._base,
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
            "target_modules": [each.key for each in self._targets if not each.is_parameter],
            "target_parameters": [each.key for each in self._targets if each.is_parameter] or None,
            "rank_pattern": {key: count * rank for key, count in joined.items()},
            "alpha_pattern": {key: count * alpha for key, count in joined.items()},
        }

    def write(self, source: TensorSource, writing: Writing, run_id: str | None = None) -> None:
        """`writing` opens a new file of the folder by name."""
        from safetensors.torch import save

        texts = {ADAPTER_CONFIG: json.dumps(self._config(), indent=2) + "\n", **self._tokenizer}
        small = {name: text.encode() for name, text in texts.items()}
        tensors = {name: read().to(self._dtype).contiguous() for name, read in self.readers(source).items()}
        for name, content in {ADAPTER_WEIGHTS: save(tensors, export_marks(small, run_id)), **small}.items():
            with writing(name) as stream:
                stream.write(content)
