"""The operators that one rank calls in a step, through all pipeline stages."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from engine.distributed.parallel import Parallel, Shard
from engine.models.spec import ModelSpec
from engine.scheduling.cost import Shape
from twinpool.planning.prices.operators import Call

_LATENT_HEAD_DIM = 288  # Half of what a token keeps in the tables' model.


@dataclass(frozen=True)
class StepCalls:
    spec: ModelSpec
    parallel: Parallel
    quantization: str = "none"

    @cached_property
    def rank_spec(self) -> ModelSpec:
        return Shard(self.spec, self.parallel).spec

    @cached_property
    def matrices(self) -> Counter[tuple[float, float]]:
        """By outputs and inputs, how many a rank multiplies by."""
        ranks, found = self.parallel.dense_ranks, list[tuple[float, float, int]]()
        kept = {"outputs": 1 / ranks, "kv_heads": self.rank_spec.kv_heads / self.spec.kv_heads}
        for each in self.spec.products:
            outputs = each.outputs * kept.get(each.split, 1)
            outputs += found.pop()[0] if each.joins else 0
            found.append((outputs, each.inputs / (ranks if each.split == "inputs" else 1), each.count))
        return sum((Counter({(outputs, inputs): count}) for outputs, inputs, count in found), Counter())

    def data_type(self, of_experts: bool = False) -> str:
        if not (stored := self.spec.quantized):
            return self.quantization if self.quantization in ("fp8", "int8", "int4") else "bfloat16"
        bits = stored.expert_bits if of_experts else stored.dense_bits
        if bits >= 12:
            return "bfloat16"
        if bits < 6:
            return "nvfp4" if stored.method == "modelopt" else "int4"
        return {"fp8": "fp8_block", "gptq": "int8", "awq": "int8"}.get(stored.method, "fp8")

    def dense(self, tokens: int) -> list[Call]:
        """For a data-parallel rank's own tokens."""
        calls = [
            Call(count, "product", self.data_type(), (tokens, *sizes))
            for sizes, count in self.matrices.items()
        ]
        if (ranks := self.parallel.dense_ranks) > 1:
            sums = 2 * (
                len(set(self.spec.transformers.decoder_layers))
                if self.spec.transformers
                else self.spec.layers
            )
            calls.append(Call(sums, "all_reduce", "bfloat16", (tokens * self.spec.hidden_size, ranks)))
        return calls

    def experts(self, tokens: int) -> list[Call]:
        """For the tokens of all data-parallel ranks."""
        if not (experts := self.spec.routed_experts):
            return []
        ranks = self.parallel.tensor
        owners, slices = (ranks, 1) if self.parallel.expert else (1, ranks)
        inner = experts.intermediate_size / slices * (1 if experts.is_gated else 2 / 3)
        sizes = (tokens, experts.hidden_size, inner, experts.per_token, experts.count, owners)
        exchanges = ("all_gather", "reduce_scatter") if self.parallel.data else ()
        return [
            Call(experts.layers, "experts", self.data_type(of_experts=True), sizes),
            *(
                Call(experts.layers, each, "bfloat16", (tokens * experts.hidden_size, ranks))
                for each in exchanges
            ),
        ]

    def head(self, sequences: int) -> list[Call]:
        """For the sequences of all data-parallel ranks."""
        outputs = self.spec.vocab_size / self.parallel.dense_ranks
        return [Call(1, "product", "bfloat16", (sequences, outputs, self.spec.hidden_size))]

    def attention(self, shape: Shape, sliding: bool) -> list[Call]:
        """Of the layers with a sliding window, or of the others, which include those with a state."""
        spec, own = self.spec, self.rank_spec
        states = spec.states.layers if spec.states else ()
        layers = sum(bool(each) == sliding for at, each in enumerate(spec.layer_windows) if at not in states)
        reach = self.window if sliding else spec.context_length + 1
        kind = "latent" if spec.latent_rank else "attention"
        heads = (own.heads,) if spec.latent_rank else (own.heads, own.kv_heads, own.head_dim)
        times = layers * (own.head_dim / _LATENT_HEAD_DIM if spec.latent_rank else 1)
        contexts = [min(position + 1, reach) for position, tokens in shape if tokens == 1]
        launches = [("decode", len(contexts), sum(contexts) / len(contexts))] if contexts else []
        launches += [
            ("prefill", tokens, min(position + tokens, reach + tokens / 2))
            for position, tokens in shape
            if tokens > 1
        ]
        data_type, calls = "fp8" if spec.fp8_kv else "bfloat16", []
        for phase, rows, context in launches:
            calls.append(Call(times, f"{phase}_{kind}", data_type, (rows, context, *heads)))
            if spec.states and not sliding:
                calls.append(Call(len(states), f"{phase}_state", "bfloat16", (rows, spec.states.values)))
        return [each for each in calls if each.times]

    @property
    def window(self) -> int:
        return max(filter(None, self.spec.layer_windows), default=0)

    def of(self, shape: Shape) -> list[Call]:
        """A whole step, in which each data-parallel rank has these chunks."""
        tokens, ranks = sum(size for _, size in shape), self.parallel.data_ranks
        return [
            *self.dense(tokens),
            *self.experts(ranks * tokens),
            *self.head(ranks * len(shape)),
            *self.attention(shape, sliding=False),
            *self.attention(shape, sliding=True),
        ]
