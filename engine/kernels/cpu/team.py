"""How threads share a run of phases, each of which needs the results of the one before.

Tasks are numbered through all phases, and a thread takes the next number when it comes free. So a core that
is held up delays the rest by one task, and a thread knows its task early enough to fetch for it while it
waits. Each thread goes through each phase as:

    while has_task(seat, tasks):
        task = start(seat)
        ...
        finish(seat)
"""

import numpy as np

from engine.kernels.cpu import simd
from engine.kernels.cpu.jit import allocator, routine
from engine.kernels.cpu.simd import Array

Seat = tuple[Array, Array]  # The team's counters, and this thread's.

_TAKEN, _FINISHED = 0, 16  # Far enough apart for a cache line each.
_TICKET, _PHASE_START = 0, 1
_SPINS = 2000  # After these, a waiting thread offers its core to whoever else wants one.


@allocator
def new_team() -> Array:
    counters = np.empty(2 * _FINISHED, np.int64)
    counters[_TAKEN] = counters[_FINISHED] = 0
    return counters


@allocator
def join(team: Array) -> Seat:
    own = np.empty(2 * _FINISHED, np.int64)
    own[_TICKET], own[_PHASE_START] = simd.increment(team, _TAKEN), 0
    return team, own


@routine
def has_task(seat: Seat, tasks: int) -> bool:
    """Whether this thread's task is among the phase's `tasks`. If not, the thread leaves the phase."""
    own = seat[1]
    if own[_TICKET] < own[_PHASE_START] + tasks:
        return True
    own[_PHASE_START] += tasks
    return False


@routine
def next_task(seat: Seat) -> int:
    return int(seat[1][_TICKET] - seat[1][_PHASE_START])


@routine
def may_start(seat: Seat) -> bool:
    return bool(simd.read_counter(seat[0], _FINISHED) >= seat[1][_PHASE_START])


@routine
def start(seat: Seat) -> int:
    spins = 0
    while not may_start(seat):
        spins += 1
        if spins > _SPINS:
            simd.yield_core()
    return next_task(seat)


@routine
def finish(seat: Seat) -> None:
    simd.increment(seat[0], _FINISHED)
    seat[1][_TICKET] = simd.increment(seat[0], _TAKEN)
