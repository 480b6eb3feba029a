"""What a worker tells the router of its speed and its troubles, when that is news. Pure."""

from collections.abc import Callable

from cluster.protocol.messages import Event, Notice, SpeedReport
from engine.scheduling.budget import MIN_CHUNK_TOKENS, StepCost
from engine.scheduling.scheduler import Scheduler

_SLOW_STEPS_TO_REPORT = 10
_DRIFT_CHANGE_TO_REPORT = 0.04


class Reports:
    def __init__(self, scheduler: Scheduler, emit: Callable[[Event], None]) -> None:
        self._scheduler, self._emit = scheduler, emit
        self.speed = SpeedReport()  # What the router was last told.
        self._slow_steps = 0  # In a row, that were minimal and still missed the ITL SLO.
        self._noticed_topics: set[str] = set()

    def step_ended(self, cost: StepCost, step_s: float) -> None:
        self.report_speed()
        if not cost.streams:
            return
        slo_ms = self._scheduler.budget.limits.itl_slo_ms
        self._slow_steps = self._slow_steps + 1 if cost.is_minimal and 1000 * step_s > slo_ms else 0
        if self._slow_steps == _SLOW_STEPS_TO_REPORT:
            self.notice_once(
                "slo",
                f"--itl-slo-ms {slo_ms:g} cannot be met: the smallest step for "
                f"{cost.streams} stream(s) takes {1000 * step_s:.0f} ms. Prompts still advance by "
                f"{MIN_CHUNK_TOKENS} tokens a step; a higher SLO would prefill them faster.",
            )

    def disk_failed(self, problem: str) -> None:
        self.notice_once(
            "disk", f"--kv-disk-path: {problem}. Prompts are computed instead; this is said once."
        )

    def report_speed(self) -> None:
        budget, known = self._scheduler.budget, self.speed
        chunk, decode = budget.chunk_drift.factor, budget.decode_drift.factor
        cap = self._scheduler.batch_cap.lowered_to
        change = abs(chunk / known.chunk_drift - 1) + abs(decode / known.decode_drift - 1)
        tiers = self._scheduler.tiers
        copies = tiers.speeds if tiers and tiers.speeds is not tiers.limits.speeds else None
        if change > _DRIFT_CHANGE_TO_REPORT or cap != known.max_num_seqs or copies is not known.copies:
            self.speed = SpeedReport(chunk, decode, cap, copies)
            self._emit(self.speed)

    def notice_once(self, topic: str, text: str) -> None:
        if topic not in self._noticed_topics:
            self._noticed_topics.add(topic)
            self._emit(Notice(text))
