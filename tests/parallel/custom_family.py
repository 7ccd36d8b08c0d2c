"""A plugin: a Llama whose keys freeze parameters, give them multipliers, and add a term to the objective."""

import dataclasses
import re

from torchtitan import DecoderShape, Flavor, HiddenStateLoss, register_family

LR_SCALE, DECAY_SCALE, PROBE_WEIGHT = 0.25, 3.0, 0.7


class ProbeLoss(HiddenStateLoss):
    """Regresses the label on one channel, at about one token in six."""

    name, weight, fields = "probe", PROBE_WEIGHT, ("tokens", "labels")

    def count(self, tokens, labels):
        return self._counted(tokens, labels).sum()

    def summed(self, hidden, tokens, labels):
        return (hidden[..., 0] - labels / 100).square()[self._counted(tokens, labels)].sum()

    def _counted(self, tokens, labels):
        return (tokens % 3 == 0) & (labels % 2 == 0)


class EveryTokenLoss(HiddenStateLoss):
    """Counts every token that it is shown, and reads no labels."""

    name, weight, fields = "every_token", PROBE_WEIGHT, ("tokens",)

    def count(self, tokens):
        return (tokens >= 0).sum()

    def summed(self, hidden, tokens):
        return (hidden[..., 0] - tokens / 100).square().sum()


@dataclasses.dataclass(frozen=True)
class CustomShape(DecoderShape):
    frozen: str = ""  # a pattern of parameters' names
    scaled: str = ""
    probe: bool = False
    every_token: bool = False

    def configure_parameter(self, name, param):
        if self.frozen and re.search(self.frozen, name):
            return dataclasses.replace(param, trainable=False)
        if self.scaled and re.search(self.scaled, name):
            return dataclasses.replace(param, lr_scale=LR_SCALE, decay_scale=DECAY_SCALE)
        return param

    def loss_terms(self):
        return [term() for term, wanted in ((ProbeLoss, self.probe), (EveryTokenLoss, self.every_token)) if wanted]


register_family("custom", CustomShape, flavors={"debugmodel": Flavor(40, 2, 4)})
