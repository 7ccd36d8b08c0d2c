"""CompleteP as its table reads: multipliers in the forward pass, and PyTorch's optimizers with a group for each weight.

The model has `width` times the base's width in every matrix, and `depth` times its layers.
"""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.optim.plain_muon import PlainMuon
from torchtitan import Init
from torchtitan.models.build import allocate, build_module
from torchtitan.models.init import fill

MATRIX = re.compile(r"\.w[qkvo123](\.weight)?$")


class Ratios(NamedTuple):
    width: int
    depth: int
    head: int  # of a head's size


def _init(name, weight, shape, ratios):
    head_std = (shape.dim / ratios.width) ** -0.5
    if name == "output.weight" or (name == "tok_embeddings.weight" and shape.tie_embeddings):
        return Init(head_std, limit=3 * head_std)
    if name == "tok_embeddings.weight":
        return Init(1.0)
    if "router" in name:
        return Init(0.02)
    if not MATRIX.search(name):
        return Init(mean=float("norm" in name and shape.family != "gemma3"))
    std = 0.02
    if re.search(r"\.w[o23]", name) and shape.family not in ("gemma3", "olmo2"):
        std /= (2 * (int(name.split(".")[1]) // ratios.depth + 1)) ** 0.5
    return Init(std / ratios.width**0.5, stacked=weight.ndim == 3)


def _multiply(module, factor):
    module.register_forward_hook(lambda module, inputs, output: output * factor)


def build(shape, ratios, seed):
    model = build_module(shape)
    allocate(model, torch.device("cpu"))
    for name, weight in model.named_parameters():
        fill(weight, name, _init(name, weight, shape, ratios), seed)
    if shape.family == "gemma3":  # it multiplies by the root of its own width, where the table has a constant
        _multiply(model.tok_embeddings, ratios.width**-0.5)
    for block in model.layers.values():
        block.attention.query_scale *= ratios.head**-0.5
        _multiply(block.attention_post_norm or block.attention, 1 / ratios.depth)
        _multiply(block.ffn_post_norm or block.feed_forward or block.moe, 1 / ratios.depth)
        if block.moe:
            block.moe.router.register_forward_pre_hook(lambda _, inputs: (inputs[0] / ratios.width, *inputs[1:]))
    return model


def optimizers(model, settings, ratios):
    (m, depth, _), adam, muon = ratios, [], []
    for name, weight in model.named_parameters():
        lr, decay, eps = settings.lr, settings.weight_decay, settings.eps / m
        for group in settings.groups:
            if re.search(group.match, name):
                lr, decay = lr * group.lr_scale, group.weight_decay
        if name.startswith("layers."):
            eps /= depth
        if re.search("[qk]_norm", name) and model.spec.layers[0].attention.qk_norm.per_head:
            eps *= m / ratios.head  # all heads share it, so its gradient is their sum
        if not MATRIX.search(name):
            adam.append({"params": weight, "lr": lr, "weight_decay": decay, "eps": eps})
        elif settings.name == "Muon":
            matrices = (lambda each: each) if weight.ndim == 3 else (lambda each: [each])
            muon.append({"params": weight, "lr": lr / m**0.5, "weight_decay": decay * m**0.5, "matrices": matrices})
        else:
            adam.append({"params": weight, "lr": lr / m, "weight_decay": decay * m, "eps": eps})
    return [torch.optim.AdamW(adam, betas=(0.9, 0.95)), *([PlainMuon(muon, settings.lr)] if muon else [])]


def train(shape, settings, ratios, seed, batches):
    """Returns the logits of each batch, before the step on it."""
    model, found = build(shape, ratios, seed), []
    rules = optimizers(model, settings, ratios)
    for tokens, labels in batches:
        logits = model(tokens) / ratios.width
        found.append(logits.detach())
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        for rule in rules:
            rule.step()
            rule.zero_grad()
    return found
