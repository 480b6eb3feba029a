import torch  # isort: skip  # noqa: F401  # First, as in the kernels, so that Numba shares its OpenMP runtime.
import numba
import numpy as np
import pytest

from engine.kernels.cpu import atomics, team

PHASES = np.array([1, 0, 7, 2, 64, 0, 0, 3, 1, 500] * 20)


@numba.njit(parallel=True)
def run(threads, present, runs, early):
    shared, done = team.new_team(threads), np.zeros(1, np.int64)
    for rank in numba.prange(present):
        thread, before = team.join(shared, rank), 0
        for phase in range(len(PHASES)):
            while team.take(thread, PHASES[phase], threads if phase % 3 else 1):
                atomics.add_to_counter(runs, before + team.taken(thread), np.int64(1))
                early[rank] += atomics.read_counter(done, 0) < before
                atomics.add_to_counter(done, 0, np.int64(1))
            before += PHASES[phase]


@pytest.mark.parametrize(("threads", "present"), [(1, 1), (2, 2), (7, 7), (2, 1), (7, 2)])
def test_each_task_runs_once_and_after_the_earlier_phases_even_if_threads_never_come(threads, present):
    for _ in range(20):
        runs, early = np.zeros(PHASES.sum(), np.int64), np.zeros(present, np.int64)
        run(threads, present, runs, early)
        assert (runs == 1).all() and not early.any()
