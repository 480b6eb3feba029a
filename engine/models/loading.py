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
    # Importing transformers' modelling code takes seconds, so it is done only where it is needed.
    model: Model
    if described := shard.whole.transformers:
        from engine.models.transformers_backend.model import TransformersDecoder

        model = TransformersDecoder(shard, weights, kernels, groups, quantization)
        first_layer = described.decoder_layers[shard.layers.start] if shard.stage else 0
    else:
        model, first_layer = Decoder(shard, weights, kernels, groups, quantization), shard.layers.start
    if shard.whole.vision and first_layer < shard.whole.vision.reading_layers:
        from engine.models.vision.encoder import VisionEncoder

        model.encoder = VisionEncoder(shard.whole, weights, kernels)
    return model
