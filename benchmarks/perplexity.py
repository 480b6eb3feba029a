"""What narrower weights and arithmetic cost in perplexity, on the prose of this project's manual.

python -m benchmarks.perplexity MODEL [FILE]

It scores the second half of each window, as llama.cpp does. FILE gets the text, for
`llama-perplexity -f FILE -c 512 --chunks 12`.
"""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer

from engine.execution.batch import Batch
from engine.execution.kv_cache import KVCache
from engine.execution.loading import choose_kernels
from engine.kernels.linear.rounding import Quantization
from engine.models.checkpoint import Checkpoint
from engine.models.config import read_spec
from engine.models.decoder import Decoder
from engine.models.files import fetch_description, fetch_weights
from engine.scheduling.blocks import blocks_for
from engine.scheduling.plan import Chunk

CPU, WINDOW, WINDOWS = torch.device("cpu"), 512, 12


def perplexity(
    name: str, windows: torch.Tensor, dtype: torch.dtype, quantization: Quantization, fp8_kv: bool = False
) -> float:
    spec, blocks = replace(read_spec(fetch_description(name)), fp8_kv=fp8_kv), blocks_for(WINDOW)
    kernels, cache = (
        choose_kernels(spec, CPU, dtype, len(os.sched_getaffinity(0)), print),
        KVCache(spec, blocks, dtype, CPU),
    )
    model, losses = Decoder(spec, Checkpoint(fetch_weights(name)), kernels, quantization=quantization), []
    for tokens in windows:
        batch = Batch.of([Chunk(0, tokens[:-1].tolist(), 0, [[*range(blocks)]], None)], kernels)
        logits = model.head(model.hidden(batch, cache)[WINDOW // 2 :])
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[WINDOW // 2 + 1 :]))
    return math.exp(torch.stack(losses).mean())


def main(name: str, file: str | None = None) -> None:
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    prose = " ".join(
        line for page in pages for line in page.read_text("utf-8").splitlines() if line[:1].isalpha()
    )
    if file:
        Path(file).write_text(prose, "utf-8")
    tokens = Tokenizer.from_file(str(fetch_description(name) / "tokenizer.json")).encode(prose).ids
    windows = torch.tensor(tokens[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
    exact = perplexity(name, windows, torch.float32, "none")
    print(f"float32: {exact:.3f}")
    ways: list[tuple[torch.dtype, Quantization, bool]] = [
        (torch.bfloat16, "none", False),
        *((torch.float32, each, False) for each in ("int8", "fp8", "int4")),
        (torch.float32, "none", True),
    ]
    for dtype, quantization, fp8_kv in ways:
        found, kv = perplexity(name, windows, dtype, quantization, fp8_kv), ", FP8 KV" * fp8_kv
        print(f"{dtype}, quantization {quantization}{kv}: {found:.3f} ({found / exact - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
