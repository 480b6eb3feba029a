"""The collectives and point-to-point calls between one worker's ranks. With one rank, each is a no-op."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

_TAG = 0  # NCCL has no tags, so Gloo must not use them either.


@dataclass
class ProcessGroups:
    """One rank's process groups. Every rank in a group must make the same calls in the same order."""

    tensor_parallel: Any = None  # The TP ranks of this pipeline stage.
    data_parallel: Any = None  # The same ranks, in place of that, where each has sequences of its own.
    previous_stage: Any = None  # This rank and the same TP rank of the previous stage.
    next_stage: Any = None  # This rank and the same TP rank of the next stage.
    world: Any = None  # All of the worker's ranks, over Gloo.
    waited_s: float = 0.0  # Time that the host has spent waiting for the previous stage.
    step_tokens: Sequence[int] = ()  # How many each data-parallel rank has. Empty if they have the same.
    _last_send: tuple[Any, torch.Tensor] | None = None  # Its work handle, and the tensor that it reads.

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums `tensor` over the TP ranks, in place."""
        if self.tensor_parallel is not None:
            self.tensor_parallel.allreduce([tensor]).wait()
        return tensor

    def all_gather(self, shard: torch.Tensor, total_columns: int) -> torch.Tensor:
        """Joins the TP ranks' columns: [rows, this rank's columns] -> [rows, total_columns]."""
        if self.tensor_parallel is None:
            return shard
        tp_size = self.tensor_parallel.size()
        # Shards may differ by a column, and the collective wants them equal.
        widest = -(-total_columns // tp_size)
        padded = shard if shard.shape[1] == widest else functional.pad(shard, (0, widest - shard.shape[1]))
        gathered = [torch.empty_like(padded) for _ in range(tp_size)]
        if len(shard):
            self.tensor_parallel.allgather([gathered], [padded.contiguous()]).wait()
        bounds = [total_columns * tp_rank // tp_size for tp_rank in range(tp_size + 1)]
        shards = [each[:, : bounds[tp_rank + 1] - bounds[tp_rank]] for tp_rank, each in enumerate(gathered)]
        return torch.cat(shards, dim=1)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites `tensor` with TP rank 0's."""
        for group in (self.tensor_parallel, self.data_parallel):
            if group is not None:
                group.broadcast([tensor]).wait()

    def through_experts(
        self,
        experts: Callable[..., torch.Tensor],
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """Sums what every rank's experts make of this rank's tokens.

        Data-parallel ranks gather all the tokens, and scatter the sums. No size depends on the routing, so
        the host never waits and a graph can hold it.
        """
        if self.data_parallel is None:
            return self.all_reduce(experts(x, chosen, weights))
        # Counted from 1, so that padding names no expert. Float32 is exact for any number of them.
        routing = self.gather_tokens(torch.cat((chosen.float() + 1, weights.float()), dim=1))
        all_chosen, all_weights = routing.chunk(2, dim=1)
        summed = experts(self.gather_tokens(x), all_chosen.long() - 1, all_weights)
        start, is_padded = self._place(len(x))
        if not is_padded:
            self.data_parallel.allreduce([summed]).wait()
            return summed[start : start + len(x)]
        own = summed.new_empty(len(summed) // self.data_parallel.size(), summed.shape[1])
        self.data_parallel._reduce_scatter_base(own, summed).wait()
        return own[: len(x)]

    def gather_tokens(self, own: torch.Tensor) -> torch.Tensor:
        """The rows of all data-parallel ranks. `first_rows` says where each rank's begin."""
        group, (start, is_padded) = self.data_parallel, self._place(len(own))
        rows = self._rows_by_rank(len(own))
        if not is_padded:
            gathered = functional.pad(own, (0, 0, start, sum(rows) - start - len(own)))
            group.allreduce([gathered]).wait()
            return gathered
        gathered = own.new_empty(sum(rows), own.shape[1])
        group._allgather_base(
            gathered, functional.pad(own, (0, 0, 0, rows[0] - len(own))).contiguous()
        ).wait()
        return gathered

    def first_rows(self, own_rows: int) -> list[int]:
        return list(accumulate(self._rows_by_rank(own_rows)[:-1], initial=0))

    def _rows_by_rank(self, own_rows: int) -> list[int]:
        """Ranks are padded to one size, unless that would more than double the rows.

        An all-reduce takes them as they are, but moves each row twice.
        """
        group = self.data_parallel
        tokens = self.step_tokens or [own_rows] * group.size()
        rows = [each * own_rows // tokens[group.rank()] for each in tokens]  # A token may have several.
        return [max(rows)] * len(rows) if max(rows) * len(rows) <= 2 * sum(rows) else rows

    def _place(self, own_rows: int) -> tuple[int, bool]:
        """This rank's first row among all, and whether every rank has as many."""
        rows = self._rows_by_rank(own_rows)
        return sum(rows[: self.data_parallel.rank()]), len(set(rows)) == 1

    def recv_from_previous_stage(self, hidden: torch.Tensor) -> torch.Tensor:
        """Receives the hidden state into `hidden`, and returns it."""
        began_s = time.monotonic()
        self.previous_stage.recv([hidden], 0, _TAG).wait()
        self.waited_s += time.monotonic() - began_s
        return hidden

    def send_to_next_stage(self, hidden: torch.Tensor) -> None:
        """Starts to send the hidden state, which the caller must not write to again.

        It does not wait, so this stage can begin its next step while the next stage is still busy.
        """
        if self.next_stage is None:
            return
        if self._last_send:
            work, _ = self._last_send
            work.wait()
        self._last_send = (self.next_stage.send([hidden], 1, _TAG), hidden)

    def all_reduce_max(self, *values: float) -> list[float]:
        """All-reduces each value with MAX over all ranks, so that they derive the same limits."""
        if self.world is None:
            return list(values)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        maxima = torch.tensor(values, dtype=torch.float64)
        self.world.allreduce([maxima], options).wait()
        return maxima.tolist()
