"""Builds a rank's model with the back end that its spec names."""

from engine.distributed.parallel import Shard
from engine.distributed.process_groups import ProcessGroups
from engine.kernels.interface import Kernels
from engine.kernels.linear.rounding import Quantization
from engine.models.decoder import Decoder
from engine.models.interface import Model
from engine.models.layer_builder import Weights


def build_model(
    shard: Shard,
    weights: Weights,
    kernels: Kernels,
    groups: ProcessGroups | None = None,
    quantization: Quantization = "none",
) -> Model:
    if not shard.whole.transformers:
        return Decoder(shard, weights, kernels, groups, quantization)
    # Importing transformers' modelling code takes seconds.
    from engine.models.transformers_backend.model import TransformersDecoder

    return TransformersDecoder(shard, weights, kernels, groups, quantization)
