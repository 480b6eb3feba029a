"""The simulator's predictions beside a real server's figures, on this machine.

    python -m benchmarks.simulator_check TRACE:SCALE:RATE[:REQUESTS]...

For one colocated worker and for 1+1, with one thread each: `twinpool profile`, which sees no trace, then
`twinpool plan` and `twinpool bench` on the same slice of each trace. SCALE multiplies its lengths, and RATE
is in requests a second.
"""

import json
import subprocess
import sys
import tempfile

from tests.support.server import Server
from twinpool.settings import DEFAULT_MODEL

LAYOUTS = {"colocated": ["--mode=colocated", "--workers=1"], "1+1": ["--mode=disaggregated", "--workers=2"]}
SETTINGS = ["--launcher=local", "--cpu-threads=1", "--max-num-batched-tokens=128"]
TARGETS = ["--ttft-slo-ms=5000", "--itl-slo-ms=250"]
PROFILE_S, REQUESTS = 36, "80"


def twinpool(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "twinpool", *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def figures(result: dict) -> list[float]:
    times = [result[kind][rank] for kind in ("ttft_ms", "gap_ms") for rank in ("p50", "p90")]
    return [result["output_tokens_per_s"], *times]


def main() -> None:
    rows = ["| Layout | Trace | Tokens/s | First token p50 | p90 | Gap p50 | p90 |", "|---" * 7 + "|"]
    with tempfile.TemporaryDirectory() as folder:
        for name, layout in LAYOUTS.items():
            flags, profile = [DEFAULT_MODEL, *layout, *SETTINGS, *TARGETS], f"{folder}/profile.json"
            twinpool("profile", *flags, f"--seconds={PROFILE_S}", f"--output={profile}")
            for case in sys.argv[1:]:
                trace, scale, rate, requests = [*case.split(":"), REQUESTS][:4]
                load = [
                    f"--trace={trace}",
                    f"--scale-lengths={scale}",
                    f"--rate={rate}",
                    f"--requests={requests}",
                    "--json",
                ]
                with Server(*flags, "--no-log-requests") as server:
                    (measured,) = json.loads(twinpool("bench", server.url, *load, *TARGETS))["results"]
                plan = twinpool("plan", *flags, *load, f"--profile={profile}", f"--output={folder}/plan.yaml")
                (predicted,) = json.loads(plan)["candidates"]
                pairs = zip(figures(predicted), figures(measured), strict=True)
                cells = [f"{guess:,.1f} / {seen:,.1f} ({guess / seen - 1:+.0%})" for guess, seen in pairs]
                rows.append(f"| {' | '.join([name, trace.rsplit('/', 1)[-1], *cells])} |")
    print("Predicted / measured, with times in ms:", *rows, sep="\n")


if __name__ == "__main__":
    main()
