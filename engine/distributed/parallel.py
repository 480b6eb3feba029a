"""How a model is divided among a worker's ranks. Pure."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from engine.errors import SetupError
from engine.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Parallel:
    """`pipeline` stages of layers, each on `tensor` ranks.

    Those ranks each hold a slice of every weight, unless the two switches say otherwise. With `expert`, each
    holds some of the experts whole. With `data`, each holds all but the experts whole, and has sequences of
    its own.
    """

    tensor: int = 1
    pipeline: int = 1
    expert: bool = False
    data: bool = False

    def __str__(self) -> str:
        experts = f" EP{self.tensor}" if self.expert else f" TP{self.tensor}" if self.data else ""
        stages = f" PP{self.pipeline}" if self.pipeline > 1 else ""
        return f"{'DP' if self.data else 'TP'}{self.tensor}{experts}{stages}"

    @property
    def data_ranks(self) -> int:
        """Among how many ranks of a stage the sequences are divided."""
        return self.tensor if self.data else 1

    @property
    def dense_ranks(self) -> int:
        """Among how many ranks of a stage the heads, and all weights but the experts', are divided."""
        return 1 if self.data else self.tensor

    @property
    def is_wide(self) -> bool:
        """Whether it is laid out for its experts. A stage may then span nodes."""
        return self.expert or self.data

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def leader(self) -> int:
        """The rank that plans and samples. It is in the last stage, where the logits are."""
        return self.ranks - self.tensor

    def check(self, spec: ModelSpec) -> None:
        """Raises unless the model can be divided so."""
        if self.expert or self.data:
            self._check_experts(spec)
        if self.dense_ranks not in (sizes := tensor_sizes(spec)):
            raise SetupError(
                f"a tensor-parallel size of {self.tensor} does not divide the model's {spec.heads} heads and "
                f"{spec.kv_heads} KV heads; these do: {', '.join(map(str, sizes))}"
            )
        if (
            self.tensor > 1
            and not (self.expert and self.data)
            and spec.quantized
            and spec.quantized.reorders_inputs
        ):
            raise SetupError(
                "the checkpoint's groups are in activation order (desc_act), which tensor parallelism would "
                "cut through; use --pipeline-parallel-size"
            )
        if self.pipeline > 1 and spec.transformers and not spec.transformers.can_pipeline:
            raise SetupError(
                f"{spec.family} cannot be pipelined, since its layers pass on more than the hidden state; "
                "use --tensor-parallel-size"
            )
        if self.pipeline > (most := len(_stage_starts(spec))):
            raise SetupError(
                f"a pipeline-parallel size of {self.pipeline} is more than the model's {most} layers"
            )

    def _check_experts(self, spec: ModelSpec) -> None:
        flag = "--enable-expert-parallel" if self.expert else "--enable-dp-attention"
        if not (experts := spec.routed_experts):
            raise SetupError(f"{flag} is for a mixture of experts, and the model has none; use --workers")
        if self.expert and self.tensor > experts.count:
            raise SetupError(f"{flag} cannot divide {experts.count} experts among {self.tensor} ranks")


WHOLE = Parallel()


def tensor_sizes(spec: ModelSpec) -> list[int]:
    """The TP sizes that divide the query heads, and either divide the KV heads or replicate them evenly."""
    can_replicate = not spec.transformers or spec.transformers.can_replicate_kv
    return [
        size
        for size in _divisors(spec.heads)
        if spec.kv_heads % size == 0 or (can_replicate and size % spec.kv_heads == 0)
    ]


def _stage_starts(spec: ModelSpec) -> list[int]:
    """The layers at which a pipeline stage may begin: the first of each decoder layer."""
    owners = spec.transformers.decoder_layers if spec.transformers else range(spec.layers)
    return [layer for layer in range(spec.layers) if not layer or owners[layer] != owners[layer - 1]]


def _part(size: int, index: int, parts: int) -> range:
    return range(size * index // parts, size * (index + 1) // parts)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


@dataclass(frozen=True)
class Shard:
    """The layers and heads of a model that one rank holds."""

    whole: ModelSpec
    parallel: Parallel = WHOLE
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.parallel.tensor

    @property
    def tp_rank(self) -> int:
        return self.rank % self.parallel.tensor

    @property
    def dense_rank(self) -> int:
        """Its place among the ranks that its dense layers sum over."""
        return self.rank % self.parallel.dense_ranks

    @property
    def is_last_stage(self) -> bool:
        return self.rank >= self.parallel.leader

    @property
    def is_leader(self) -> bool:
        return self.rank == self.parallel.leader

    @cached_property
    def layers(self) -> range:
        return self._layers_by_stage[self.stage]

    @property
    def _layers_by_stage(self) -> list[range]:
        """If the layers do not divide, the last stage, which also has the output layer, gets the fewest."""
        starts, stages = _stage_starts(self.whole), self.parallel.pipeline
        bounds = [starts[-(-len(starts) * stage // stages)] for stage in range(stages)]
        return [range(*pair) for pair in pairwise([*bounds, self.whole.layers])]

    @property
    def kv_heads(self) -> range:
        """This rank's KV heads. With fewer of them than TP ranks, neighbouring ranks replicate one."""
        own = self.of(self.whole.kv_heads)
        return range(own.start, max(own.stop, own.start + 1))

    def of(self, size: int) -> range:
        """This rank's slice of a dimension of a dense layer."""
        return _part(size, self.dense_rank, self.parallel.dense_ranks)

    def experts(self, count: int) -> range:
        return _part(count, self.tp_rank, self.parallel.tensor) if self.parallel.expert else range(count)

    def of_expert(self, size: int) -> range:
        """This rank's slice of the inner dimension of each of its experts."""
        return range(size) if self.parallel.expert else _part(size, self.tp_rank, self.parallel.tensor)

    @property
    def spec(self) -> ModelSpec:
        """The shape that this rank's kernels and KV cache see."""
        whole, states = self.whole, self.whole.states
        if states:
            own = tuple(layer - self.layers.start for layer in states.layers if layer in self.layers)
            states = replace(states, layers=own)
        return replace(
            whole,
            heads=whole.heads // self.parallel.dense_ranks,
            kv_heads=len(self.kv_heads),
            intermediate_size=len(self.of(whole.intermediate_size)),
            layer_windows=whole.layer_windows[self.layers.start : self.layers.stop],
            states=states,
            stage_kv_layout=whole.kv_layout.of_stage(self.stage, self._layers_by_stage),
        )
