"""The throughput of 16 streams on four LoRA adapters of rank 16, against a server that has no adapters.

python -m benchmarks.adapters MODEL [FLAGS]
"""

import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import peft
from transformers import AutoModelForCausalLM

from benchmarks.race import SETTLE_S, spread, warm
from benchmarks.servers import twinpool_command
from benchmarks.workloads import fresh_prompt, token_times
from twinpool.bench.report import table

ADAPTERS, RANK, STREAMS, ROUNDS = ["a", "b", "c", "d"], 16, 16, 5
LENGTHS = ((128, 64), (8, 128))  # Tokens in and out.


def save_adapters(model: str, folder: str) -> None:
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    for name in ADAPTERS:
        adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
        adapted.save_pretrained(f"{folder}/{name}")


def tokens_per_s(url: str, models: list[str], prompt_tokens: int, tokens: int) -> float:
    def stream(index: int) -> None:
        token_times(url, fresh_prompt(prompt_tokens), tokens, model=models[index % len(models)])

    time.sleep(SETTLE_S)
    start = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(stream, range(STREAMS)))
    return STREAMS * tokens / (time.perf_counter() - start)


def main(model: str, flags: str = "") -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_adapters(model, folder)
        modules = ",".join(f"{name}={folder}/{name}" for name in ADAPTERS)
        with (
            warm(twinpool_command(model, flags)) as plain,
            warm(twinpool_command(model, f"{flags} --lora-modules {modules}")) as adapted,
        ):
            ways = {
                "no adapters": (plain, [model]),
                "adapters loaded and unused": (adapted, [model]),
                "four adapters": (adapted, ADAPTERS),
            }
            for lengths in LENGTHS:
                rates = defaultdict[str, list[float]](list)
                for turn in range(ROUNDS):
                    for name in [*ways][:: -1 if turn % 2 else 1]:
                        rates[name].append(tokens_per_s(*ways[name], *lengths))
                rows = [["{} in and {} out".format(*lengths), "tokens/s", "ratio"]]
                for name, own in rates.items():
                    ratios = [each / base for each, base in zip(own, rates["no adapters"], strict=True)]
                    rows.append([name, spread(own, 1), spread(ratios, 2)])
                print(table(rows), end="\n\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
