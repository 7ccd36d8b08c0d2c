"""A decoder with weights that are far from their first ones."""

import torch

from tests.helpers import tiny
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.models.decoder import Decoder
from torchtitan.models.resolve import resolve_shape

CPU = torch.device("cpu")


def sharp(case, attention="auto", masked=False):
    """At its first weights attention is nearly uniform and the gate is a half, which would hide most mistakes."""
    shape = resolve_shape(tiny(**case).model)
    model = Decoder(shape.spec, choose_kernels(CPU, attention, work=Workload(document_masking=masked)))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean="norm" in name, std=2 if "sinks" in name else 0.3)
    return shape, model
