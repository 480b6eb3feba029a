"""What the modules that Twinpool puts into a model know of the running step."""

from collections import Counter
from collections.abc import Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

import torch

from engine.execution.batch import Batch
from engine.execution.kv_cache import KVCache
from engine.kernels.interface import Attention
from engine.platforms.device import LayerProgress

Rotation = tuple[torch.Tensor, torch.Tensor]  # Cosines and sines, [1, tokens, head_dim], with equal halves.


@dataclass
class Step:
    batch: Batch
    cache: KVCache
    attend: Attention
    rope: torch.Tensor  # What `attend` rotates by.
    progress: LayerProgress | None
    hidden: torch.Tensor  # [1, tokens, hidden_size]: what the previous pipeline stage sent.
    decoder_layers: Container[int]  # Those that run. The others pass their input on.
    calls: Counter[torch.nn.Module] = field(default_factory=Counter)  # A model may loop over its layers.
    rotation: Rotation | Literal["unset"] | None = "unset"

    def rotate_by(self, rotation: Rotation | None) -> None:
        """Sets the RoPE of the calls of `attend` that follow."""
        if rotation is not self.rotation:
            self.rotation, half = rotation, self.rope.shape[1] // 2
            if rotation:
                self.rope.copy_(torch.cat([each[0, :, :half] for each in rotation], dim=1))
            else:
                self.rope.zero_()[:, :half].fill_(1)

    def next_call(self, module: torch.nn.Module) -> int:
        """How often the module has already run in this step."""
        self.calls[module] += 1
        return self.calls[module] - 1

    def layer_done(self) -> None:
        if self.progress:
            self.progress.layer_done()


running_step: ContextVar[Step] = ContextVar("running_step")
