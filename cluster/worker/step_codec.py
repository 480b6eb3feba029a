"""A plan as the leader rank sends it to the other ranks: what the model reads, with tables as deltas."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from engine.execution.table_deltas import TableTracker, table_rows
from engine.models.adapters.weights import InstallAdapterLayer
from engine.scheduling.plan import Chunk, EncoderSlice, Plan, Scoring
from engine.scheduling.request import SamplingParams, Tile

_CHUNK_FIELDS = 11
_DELTA_FIELDS = 4
# Only the leader samples. The other ranks need to know only which rows get logits.
_ANY_SAMPLING = SamplingParams()


@dataclass(frozen=True, slots=True)
class EncodedStep:
    """Each field of bytes is an array of int64."""

    # For each: table row, admission, position, tokens, samples, tokens to score, state entries,
    # adapter slot, RoPE shift, tiles.
    chunks: bytes
    token_ids: bytes
    table_deltas: bytes  # For each: table row, KV group, start, number of blocks, and then those blocks.
    adapter_layers: tuple[InstallAdapterLayer, ...] = ()  # To be installed before the step.
    encoder_slices: tuple[EncoderSlice, ...] = ()
    tiles: tuple[Tile, ...] = ()


class StepEncoder:
    """The leader's end. Every step that it encodes must reach every decoder, in order."""

    def __init__(self) -> None:
        self._tracker = TableTracker()

    def encode(self, plan: Plan) -> EncodedStep:
        slices = tuple(chunk.encoder_slice for chunk in plan if chunk.encoder_slice)
        plan = [chunk for chunk in plan if chunk.token_ids] if slices else plan
        rows = table_rows(plan)
        tiles: list[Tile] = []
        chunks: list[int] = []
        token_ids: list[int] = []
        for chunk, row in zip(plan, rows, strict=True):
            scored = len(chunk.scoring.token_ids) if chunk.scoring else 0
            chunks += (row, chunk.admission, chunk.position, len(chunk.token_ids), chunk.samples, scored)
            chunks += (*chunk.state_entries, chunk.adapter_slot, chunk.rope_shift, len(chunk.tiles))
            tiles += chunk.tiles
            token_ids += chunk.token_ids
        deltas: list[int] = []
        for delta in self._tracker.deltas(plan, rows):
            deltas += (delta.row, delta.kv_group, delta.start, len(delta.blocks), *delta.blocks)
        return EncodedStep(_packed(chunks), _packed(token_ids), _packed(deltas), (), slices, tuple(tiles))


class StepDecoder:
    """Another rank's end. It keeps the block tables, so a plan is valid until the next one is decoded."""

    def __init__(self, kv_groups: int) -> None:
        self._tables: defaultdict[int, list[list[int]]] = defaultdict(lambda: [[] for _ in range(kv_groups)])

    def decode(self, step: EncodedStep) -> Plan:
        deltas = iter(_unpacked(step.table_deltas))
        while header := list(islice(deltas, _DELTA_FIELDS)):
            row, kv_group, start, count = header
            self._tables[row][kv_group][start:] = islice(deltas, count)

        fields = _unpacked(step.chunks)
        token_ids = _unpacked(step.token_ids)
        plan = [Chunk(0, [], 0, [], None, encoder_slice=each) for each in step.encoder_slices]
        first_token, tiles = 0, iter(step.tiles)
        for offset in range(0, len(fields), _CHUNK_FIELDS):
            own = fields[offset : offset + _CHUNK_FIELDS]
            row, admission, position, tokens, samples, scored, *rest = own
            state_read, state_written, adapter_slot, rope_shift, tile_count = rest
            chunk = Chunk(
                request_id=0,
                token_ids=token_ids[first_token : first_token + tokens],
                position=position,
                block_tables=self._tables[row],
                sampling=_ANY_SAMPLING if samples else None,
                batch_slot=row,
                admission=admission,
                scoring=Scoring((0,) * scored, 0) if scored else None,
                draft_tokens=max(0, samples - 1),
                state_entries=(state_read, state_written),
                adapter_slot=adapter_slot,
                tiles=tuple(islice(tiles, tile_count)),
                rope_shift=rope_shift,
            )
            plan.append(chunk)
            first_token += tokens
        return plan


def _packed(numbers: list[int]) -> bytes:
    return array("q", numbers).tobytes()


def _unpacked(data: bytes) -> list[int]:
    return array("q", data).tolist()
