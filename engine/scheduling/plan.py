"""One step, as plain data. A runner executes it; a simulator can price it."""

from dataclasses import dataclass

from engine.scheduling.request import SamplingParams

# Stands for the token that the running step is drawing, in a step that is planned ahead of it.
PENDING = -1


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one."""

    request_id: int
    token_ids: list[int]
    position: int  # Of the first token, and so the number of tokens before it.
    blocks: list[int]  # The sequence's own table, whose entries stay put until the step ends.
    sampling: SamplingParams | None  # Set when the chunk reaches the end of the sequence.


Plan = list[Chunk]
