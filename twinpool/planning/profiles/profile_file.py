"""The schema of the file that `twinpool profile` writes.

Released files have these keys, so none may be renamed or removed, and a new one needs a default. The classes
that the planner computes with are free to change: only the conversions here follow them.
"""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from engine.errors import SetupError
from engine.models.spec import Experts, ModelSpec, States
from engine.scheduling.cost import CostModel

PROFILE_FORMAT = 1


class StoredExperts(BaseModel):
    layers: tuple[int, ...]
    count: int
    per_token: int
    intermediate_size: int
    shares_add_up: bool

    @classmethod
    def of(cls, experts: Experts) -> Self:
        return cls(
            layers=experts.layers,
            count=experts.count,
            per_token=experts.per_token,
            intermediate_size=experts.intermediate_size,
            shares_add_up=experts.shares_add_up,
        )

    def restored(self) -> Experts:
        return Experts(
            layers=self.layers,
            count=self.count,
            per_token=self.per_token,
            intermediate_size=self.intermediate_size,
            shares_add_up=self.shares_add_up,
        )


class StoredModel(BaseModel):
    family: str
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    context_length: int
    layer_windows: tuple[int | None, ...]
    rope_frequencies: tuple[float, ...]
    rope_amplitude: float = 1.0
    sliding_rope_frequencies: tuple[float, ...] = ()
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    experts: StoredExperts | None = None
    state_layers: tuple[int, ...] = ()
    state_values: int = 0
    state_kv_heads: int = 1

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        return cls(
            family=spec.family,
            dtype=spec.dtype,
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            norm_eps=spec.norm_eps,
            tied_embeddings=spec.tied_embeddings,
            context_length=spec.context_length,
            layer_windows=spec.layer_windows,
            rope_frequencies=spec.rope_frequencies,
            rope_amplitude=spec.rope_amplitude,
            sliding_rope_frequencies=spec.sliding_rope_frequencies,
            embedding_scale=spec.embedding_scale,
            query_scale=spec.query_scale,
            experts=StoredExperts.of(spec.experts) if spec.experts else None,
            state_layers=spec.states.layers if spec.states else (),
            state_values=spec.states.values if spec.states else 0,
            state_kv_heads=spec.states.kv_heads if spec.states else 1,
        )

    def restored(self) -> ModelSpec:
        return ModelSpec(
            family=self.family,
            dtype=self.dtype,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            norm_eps=self.norm_eps,
            tied_embeddings=self.tied_embeddings,
            context_length=self.context_length,
            layer_windows=self.layer_windows,
            rope_frequencies=self.rope_frequencies,
            rope_amplitude=self.rope_amplitude,
            sliding_rope_frequencies=self.sliding_rope_frequencies,
            embedding_scale=self.embedding_scale,
            query_scale=self.query_scale,
            experts=self.experts.restored() if self.experts else None,
            states=States(self.state_layers, self.state_values, self.state_kv_heads)
            if self.state_layers
            else None,
        )

    def shape(self) -> dict[str, object]:
        """The fields that decide what a step costs."""
        sizes = {"vocab_size", "hidden_size", "intermediate_size", "heads", "kv_heads", "head_dim"}
        return self.model_dump(
            include={"family", "dtype", *sizes, "tied_embeddings", "layer_windows", "experts"}
        )


class StoredCostModel(BaseModel):
    step_s: float
    sequence_s: float
    token_s: float
    context_s: float
    pair_s: float
    free_tokens: int = 0

    @classmethod
    def of(cls, cost: CostModel) -> Self:
        return cls(
            step_s=cost.step_s,
            sequence_s=cost.sequence_s,
            token_s=cost.token_s,
            context_s=cost.context_s,
            pair_s=cost.pair_s,
            free_tokens=cost.free_tokens,
        )

    def restored(self) -> CostModel:
        return CostModel(
            step_s=self.step_s,
            sequence_s=self.sequence_s,
            token_s=self.token_s,
            context_s=self.context_s,
            pair_s=self.pair_s,
            free_tokens=self.free_tokens,
        )


class StoredPrices(BaseModel):
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]
    sequence_s: float
    context_s: float
    pair_s: float


class StoredParallel(BaseModel):
    tensor: int = 1
    pipeline: int = 1
    expert: bool = False


class StoredProfile(BaseModel):
    format: int = PROFILE_FORMAT
    basis: str
    measured: bool
    spec: StoredModel
    gpu_bytes: int | None
    kv_tokens: int
    kv_bytes_per_token: int
    prices: StoredPrices
    noise: tuple[float, ...]
    belief: StoredCostModel
    request_s: float
    link_bytes_per_s: float
    parallel: StoredParallel = StoredParallel()
    wake_up_s: tuple[float, ...] = ()

    def text(self) -> str:
        return json.dumps(self.model_dump(mode="json")) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != PROFILE_FORMAT:
                raise SetupError(
                    f"{path} is of format {fields['format']!r}, and this version reads {PROFILE_FORMAT}"
                )
            return cls.model_validate(fields)
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        except (ValidationError, ValueError, LookupError, TypeError, RecursionError):
            raise SetupError(f"{path} is not a file that `twinpool profile` wrote") from None
