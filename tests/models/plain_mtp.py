"""Multi-token prediction from `transformers`' own layers, on one document at a time, with no mask and no filler."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "feed_forward": "mlp",
    **{f"w{letter}": f"{letter}_proj" for letter in "qkvo"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
}
_OF_DEPTH = {"embedding_norm": "enorm", "hidden_norm": "hnorm", "projection": "eh_proj", "output_norm": "post_norm"}


class PlainMTP(nn.Module):
    def __init__(self, shape, weights):
        from transformers import LlamaConfig, LlamaModel
        from transformers.modeling_layers import MtpLayer

        super().__init__()
        config = LlamaConfig(
            hidden_size=shape.dim,
            num_hidden_layers=shape.n_layers,
            num_attention_heads=shape.n_heads,
            num_key_value_heads=shape.n_kv_heads,
            head_dim=shape.head_dim,
            intermediate_size=shape.ffn_hidden_dim,
            vocab_size=shape.vocab_size,
            rms_norm_eps=shape.norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
            attn_implementation="sdpa",
        )
        self.shape, self.trunk = shape, LlamaModel(config)
        kinds = type(self.trunk.layers[0]), type(self.trunk.norm)
        self.depths = nn.ModuleList(MtpLayer(config, *kinds, index) for index in range(shape.mtp_depth))
        self.output = nn.Linear(shape.dim, shape.vocab_size, bias=False)
        if shape.tie_embeddings:
            self.output.weight = self.trunk.embed_tokens.weight
        self.by_our_name = {name: self.get_parameter(self._their_name(name)) for name in weights}
        assert set(self.by_our_name.values()) == set(self.parameters())
        for name, values in weights.items():
            self.by_our_name[name].data = self._reordered(name, torch.from_numpy(values), (-1, 2))

    def _their_name(self, name):
        parts = [_NAMES.get(part, part) for part in name.split(".")]
        if parts[0] == "layers" and (depth := int(parts[1]) - self.shape.n_layers) >= 0:
            return ".".join(["depths", str(depth), _OF_DEPTH.get(parts[2], f"mtp_block.{parts[2]}"), *parts[3:]])
        return name if parts[0] == "output" else ".".join(["trunk", *parts])

    def _reordered(self, name, values, pairs):
        """They pair channel i with i + head_dim / 2, and we pair neighbours."""
        if not name.endswith(("wq.weight", "wk.weight")):
            return values
        return values.unflatten(0, (-1, self.shape.head_dim)).unflatten(1, pairs).transpose(1, 2).flatten(0, 2)

    def _summed(self, hidden, targets, counted):
        logits = self.output(hidden[0, : len(targets)])[counted]
        return (
            F.cross_entropy(logits, targets[counted], reduction="sum"),
            logits.logsumexp(1).square().sum(),
            len(logits),
        )

    def _terms(self, tokens, counted, start, stop):
        """Yields the sums of the trunk and of each depth over the document `tokens[start:stop]`."""
        inputs = tokens[start : min(stop, len(tokens) - 1)][None]
        hidden, following = self.trunk(inputs).last_hidden_state, slice(start + 1, stop + 1)
        yield self._summed(hidden, tokens[following], counted[following])
        for shift, depth in enumerate(self.depths[: inputs.size(1) - 1], 1):
            embedded, positions = self.trunk.embed_tokens(inputs[:, shift:]), torch.arange(shift, inputs.size(1))[None]
            hidden = depth(embedded, hidden[:, :-1], self.trunk.rotary_emb(embedded, positions), None, positions, None)
            yield self._summed(hidden, tokens[start + shift + 1 : stop], counted[start + shift + 1 : stop])

    def step(self, samples, z_loss_weight=0.0):
        """Returns the loss, the depths' mean loss, each depth's targets, and the gradients by our names."""
        totals = [[torch.zeros(()), torch.zeros(()), 0] for _ in range(1 + len(self.depths))]
        for tokens, opens, masked in zip(samples.tokens, samples.opens, samples.masked, strict=True):
            starts = [0, *np.flatnonzero(opens[1:]) + 1]
            for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
                if start < len(tokens) - 1:
                    terms = self._terms(torch.tensor(tokens, dtype=torch.int64), torch.tensor(~masked), start, stop)
                    for total, sums in zip(totals, terms, strict=False):
                        total[:] = [before + more for before, more in zip(total, sums, strict=True)]
        loss, *ahead = (summed / max(1, count) for summed, _, count in totals)
        mtp_loss, z_loss = sum(ahead) / len(ahead), totals[0][1] / totals[0][2]
        objective = loss + self.shape.mtp_loss_weight * mtp_loss + z_loss_weight * z_loss
        found = torch.autograd.grad(objective, list(self.by_our_name.values()), materialize_grads=True)
        gradients = {
            name: self._reordered(name, each, (2, -1)) for name, each in zip(self.by_our_name, found, strict=True)
        }
        return loss.item(), mtp_loss.item(), [count for *_, count in totals[1:]], gradients
