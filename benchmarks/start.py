"""Times `twinpool serve`, from the command to a first token. A start that fills the caches goes before.

python -m benchmarks.start MODEL [FLAGS]
"""

import sys
import time

from benchmarks.race import spread
from benchmarks.servers import running, twinpool_command
from benchmarks.workloads import fresh_prompt, token_times

STARTS = 5


def seconds_to_first_token(command: str) -> float:
    started_s = time.perf_counter()
    with running(command) as server:
        token_times(server.url, fresh_prompt(32), 1)
        return time.perf_counter() - started_s


if __name__ == "__main__":
    command = twinpool_command(sys.argv[1], " ".join(sys.argv[2:]))
    times_s = [seconds_to_first_token(command) for _ in range(1 + STARTS)]
    print(f"The first start: {times_s[0]:.1f} s. Warm starts: {spread(times_s[1:], 1)} s.")
