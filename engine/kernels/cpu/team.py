"""How threads share a run of phases, each of which needs the results of the one before.

A phase's tasks are cut into shares. A thread works through its own, so that it reads memory in order and
knows what to fetch while it waits, and then helps with the others. A thread that waits holds no task, so
when another program has its core, the rest go on without it. Each thread goes through each phase as:

    while take(cursor, tasks, shares):
        task = taken(cursor)
        ...
"""

import numpy as np

from engine.kernels.cpu import atomics, simd
from engine.kernels.cpu.jit import allocator, routine
from engine.kernels.cpu.simd import Array

TeamThread = tuple[Array, Array]  # The team's counters, and this thread's.

# Tasks are numbered through all phases, so no counter is ever reset. The team's are two cache lines apart:
# the tasks finished, and then for each share the number after the last one taken.
_APART, _FINISHED = 16, 0
_RANK, _PHASE_START, _TAKEN, _DONE, _SHARES_LEFT_BEHIND, _WANTED, _FETCHED = range(7)
_MOST_FETCHED_BYTES = 320 * 1024  # Well within an L2 cache.
_SPINS = 2000  # After these, a waiting thread offers its core to whoever else wants one.


@allocator
def new_team(threads: int) -> Array:
    return _zeros(_APART * (1 + threads))


@allocator
def join(team: Array, rank: int) -> TeamThread:
    own = _zeros(_APART)
    own[_RANK] = rank
    return team, own


@allocator
def _zeros(count: int) -> Array:
    counters = np.empty(count, np.int64)
    for index in range(count):
        counters[index] = 0
    return counters


@routine
def size(thread: TeamThread) -> int:
    return len(thread[0]) // _APART - 1


@routine
def first_task(thread: TeamThread, tasks: int) -> int:
    """Of this thread's share, where each has one."""
    return int(thread[1][_RANK] * tasks // size(thread))


@routine
def has_more_of_its_own(thread: TeamThread, tasks: int) -> bool:
    """Whether the task that it took is followed by another of its share, where each thread has one."""
    own = thread[1]
    return bool(not own[_SHARES_LEFT_BEHIND] and own[_TAKEN] + 1 < (own[_RANK] + 1) * tasks // size(thread))


@routine
def fetch_when_idle(thread: TeamThread, address: int) -> None:
    """Names the memory that this thread will read next."""
    if thread[1][_WANTED] != address:
        thread[1][_WANTED], thread[1][_FETCHED] = address, 0


@routine
def _wait_for_earlier_phases(thread: TeamThread) -> None:
    team, own = thread
    spins = 0
    while atomics.read_counter(team, _FINISHED) < own[_PHASE_START]:
        if own[_WANTED] and own[_FETCHED] < _MOST_FETCHED_BYTES:
            for byte in range(own[_FETCHED], own[_FETCHED] + 1024, 64):
                simd.prefetch(own, own[_WANTED] - simd.address(own) + byte)
            own[_FETCHED] += 1024
        elif spins < _SPINS:
            spins += 1
        else:
            atomics.yield_core()


@routine
def take(thread: TeamThread, tasks: int, shares: int) -> bool:
    """False when no task is left, and the thread leaves the phase. One share starts tasks in order."""
    team, own = thread
    start = own[_PHASE_START]
    if tasks and not own[_DONE]:
        _wait_for_earlier_phases(thread)
    while tasks and own[_SHARES_LEFT_BEHIND] < shares:
        share = (own[_RANK] + own[_SHARES_LEFT_BEHIND]) % shares
        seen = atomics.read_counter(team, _APART * (1 + share))
        task = max(seen - start, share * tasks // shares)
        if task >= (share + 1) * tasks // shares:
            own[_SHARES_LEFT_BEHIND] += 1
        elif atomics.replace_counter(team, _APART * (1 + share), seen, start + task + 1):
            own[_TAKEN], own[_DONE] = task, own[_DONE] + 1
            return True
    if own[_DONE]:
        atomics.add_to_counter(team, _FINISHED, own[_DONE])
    own[_PHASE_START], own[_DONE], own[_SHARES_LEFT_BEHIND] = start + tasks, 0, 0
    return False


@routine
def taken(thread: TeamThread) -> int:
    return int(thread[1][_TAKEN])
