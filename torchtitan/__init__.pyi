"""The public names, for type checkers and editors; `__init__.py` loads them lazily."""

from torchtitan.api.jobs import make_config as make_config
from torchtitan.api.jobs import run_job as run_job
from torchtitan.api.sharding import shard as shard
from torchtitan.api.steps import StepOutput as StepOutput
from torchtitan.api.steps import make_train_step as make_train_step
from torchtitan.config.schema import Config as Config
from torchtitan.data.registry import register_dataset as register_dataset
from torchtitan.errors import InputError as InputError
from torchtitan.errors import RunError as RunError
from torchtitan.kernels.attention import register_attention as register_attention
from torchtitan.kernels.choice import Kernels as Kernels
from torchtitan.kernels.linear import Linear as Linear
from torchtitan.kernels.names import Activation as Activation
from torchtitan.layout.model_cost import MixerCost as MixerCost
from torchtitan.models.architecture import Architecture as Architecture
from torchtitan.models.architecture import read_windows as read_windows
from torchtitan.models.architecture import write_windows as write_windows
from torchtitan.models.decoder_shape import DecoderShape as DecoderShape
from torchtitan.models.families import register_family as register_family
from torchtitan.models.family import Flavor as Flavor
from torchtitan.models.handwritten import register_model as register_model
from torchtitan.models.layers.head import Head as Head
from torchtitan.models.layers.norm import ProjectionNorm as ProjectionNorm
from torchtitan.models.plan import ShardingPlan as ShardingPlan
from torchtitan.models.plan import Sublayer as Sublayer
from torchtitan.models.shape import ModelShape as ModelShape
from torchtitan.models.specs.attention import AttentionSpec as AttentionSpec
from torchtitan.models.specs.attention import LinearScaling as LinearScaling
from torchtitan.models.specs.attention import Llama3Scaling as Llama3Scaling
from torchtitan.models.specs.attention import QKNormSpec as QKNormSpec
from torchtitan.models.specs.attention import RopeSpec as RopeSpec
from torchtitan.models.specs.attention import YarnScaling as YarnScaling
from torchtitan.models.specs.decoder import DecoderSpec as DecoderSpec
from torchtitan.models.specs.decoder import LayerSpec as LayerSpec
from torchtitan.models.specs.mixer import Mixer as Mixer
from torchtitan.models.specs.mixer import MixerInputs as MixerInputs
from torchtitan.models.specs.mlp import MLPSpec as MLPSpec
from torchtitan.models.specs.params import Init as Init
from torchtitan.models.specs.params import NormSpec as NormSpec
from torchtitan.models.specs.params import ParamSpec as ParamSpec
from torchtitan.models.specs.params import linear_params as linear_params
from torchtitan.optim.rules.base import ElementwiseRule as ElementwiseRule
from torchtitan.optim.rules.base import MatrixRule as MatrixRule
from torchtitan.optim.rules.registry import register_update_rule as register_update_rule

__version__: str
