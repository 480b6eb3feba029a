"""Runs a plan's encoder slices, and gives a step's batch what its images add to it."""

from dataclasses import replace

import numpy as np
import torch

from engine.execution.batch import Batch, BatchImages
from engine.kernels.attention.metadata import TileSpan
from engine.models.interface import Model
from engine.platforms.device import to_device
from engine.scheduling.plan import Chunk, EncoderSlice, Plan


class ImageRunner:
    """Keeps the encoder's outputs for as long as the scheduler says. Every rank has one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.outputs: dict[bytes, torch.Tensor] = {}  # [tokens, fed layers + 1, hidden_size], by digest.

    def encode(self, work: EncoderSlice) -> None:
        if not (encoder := self._model.encoder):
            return
        for digest in work.evicted:
            self.outputs.pop(digest, None)
        if work.tile.inputs:
            encoder.begin(work.tile)
        if work.until_flops < work.tile.flops:
            encoder.advance(work.until_flops)
        else:
            self.outputs[work.tile.digest] = encoder.finish()

    def add_to(self, batch: Batch, plan: Plan) -> Batch:
        """For a step that no graph runs."""
        vision, device = self._model.spec.vision, batch.token_ids.device
        assert vision
        spans, embeddings, first_row = [], [], 0
        for chunk, (_, length, table_row) in zip(plan, batch.attention.chunks.as_lists(), strict=True):
            for tile in chunk.tiles:
                start, end = max(tile.position, chunk.position), min(tile.end, chunk.position + length)
                spans.append(TileSpan(first_row + start - chunk.position, start, end - start, table_row))
                if self._model.encoder:
                    embeddings.append(self.outputs[tile.digest][start - tile.position : end - tile.position])
            first_row += length
        on_host = np.concatenate([np.arange(span.row, span.row + span.tokens) for span in spans])
        rows, positions = to_device(on_host, torch.int64, device), None
        batch.token_ids.index_fill_(0, rows, vision.pad_token_id)
        if vision.sample.grid_columns:
            positions = to_device(np.hstack(list(map(_grid_positions, plan))), torch.int64, device)
        return replace(
            batch,
            images=BatchImages(rows, torch.cat(embeddings) if embeddings else None, positions),
            attention=replace(batch.attention, tile_spans=tuple(spans)),
        )


def _grid_positions(chunk: Chunk) -> np.ndarray:
    """M-RoPE's [time, height and width, tokens]. All three are equal for text."""
    indexes, shift = np.arange(chunk.position, chunk.position + len(chunk.token_ids)), chunk.rope_shift
    positions = np.tile(indexes - shift, (3, 1))
    for tile in chunk.tiles:
        inside = (indexes >= tile.position) & (indexes < tile.end)
        heights, widths = np.divmod(indexes[inside] - tile.position, tile.grid_columns)
        positions[:, inside] = tile.position - shift + np.stack((0 * heights, heights, widths))
        positions[:, indexes >= tile.end] -= tile.rope_shift
        shift += tile.rope_shift
    return positions
