"""LoRA adapters as `peft` writes them, and its answers with them."""

import torch

from engine.models.adapters.files import read_adapter
from engine.models.adapters.weights import InstallAdapterLayer
from tests.support.architectures import plain_model
from tests.support.models import Oracle

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def save_adapter(folder, base, seed=0, spread=0.05, **config):
    """Returns the oracle of the adapted model."""
    import peft

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | config
    model = peft.get_peft_model(plain_model(base), peft.LoraConfig(**config))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=spread)
    model.save_pretrained(folder)
    return Oracle(base, model.eval())


def layers_of(folder, spec, slot):
    weights = read_adapter(str(folder), spec, None)
    return [InstallAdapterLayer(slot, index, tensors) for index, tensors in enumerate(weights.layers)]


def install(model, folder, slot):
    for layer in layers_of(folder, model.shard.whole, slot):
        model.adapters.install(layer)
