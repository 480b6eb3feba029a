"""Everything that a worker decides: the prefill and decode roles over one scheduler. Pure.

Messages go in at any time, through `handle`. `plan` starts a step, which `commit` or `out_of_memory` ends,
and more steps may be planned while it runs. While none runs, `plan_draft_step` gives a draft model's.
`take_outbox` returns the events to send to the router, and the transfers and copies to start.
"""

from dataclasses import astuple, dataclass

from cluster.protocol.messages import (
    TIERS,
    Cancel,
    ConfirmIdle,
    Event,
    LimitStepTokens,
    PrefillProgress,
    PrefillStarted,
    Reserve,
    Reset,
    Role,
    Status,
    Submit,
    WorkerCapacity,
)
from cluster.worker.reports import Reports
from decode_worker.draft_model import DraftLimits
from decode_worker.role import DecodeRole
from decode_worker.speculation import Speculator
from engine.scheduling.budget import MIN_CHUNK_TOKENS, Budget, StepCost, StepLimits
from engine.scheduling.cost import CostModel
from engine.scheduling.kv.manager import PoolLimits
from engine.scheduling.plan import Plan
from engine.scheduling.request import Sample
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiers.copies import Copy, CopyEnded, CopySpeeds, TierLimits
from engine.scheduling.tiers.fetches import Fetches
from engine.scheduling.tiers.store import TierStore
from kvtransfer.protocol import Announce, FirstToken, Grant, Transfer, TransferEnded
from prefill_worker.role import PrefillLimits, PrefillRole

Input = (
    LimitStepTokens
    | Submit
    | Reserve
    | Cancel
    | Reset
    | ConfirmIdle
    | Grant
    | Announce
    | FirstToken
    | TransferEnded
    | CopyEnded
)

# A reservation may last this many hand-off timeouts. It waits out the prefill worker's whole queue, while a
# hold waits only for the decode worker's.
RESERVATION_TIMEOUTS = 10
# Limits that were lowered for lack of memory double again after this many good steps.
RECOVERY_STEPS = 1000


@dataclass(frozen=True)
class WorkerLimits:
    step: StepLimits
    pool: PoolLimits
    prefill: PrefillLimits
    tiers: TierLimits | None = None
    draft: DraftLimits | None = None  # Set where there is a draft model.


class WorkerPolicy:
    def __init__(
        self, role: Role, limits: WorkerLimits, cost: CostModel, decode_role: type[DecodeRole] = DecodeRole
    ) -> None:
        self.role, self._limits = role, limits
        self._outbox: list[Event | Transfer | Copy] = []
        self.scheduler = Scheduler(limits.pool, Budget(limits.step, cost))
        self._reports = Reports(self.scheduler, self._outbox.append)
        self.prefill = PrefillRole(self.scheduler, limits.prefill, self._outbox.append)
        reservation_timeout_s = RESERVATION_TIMEOUTS * limits.prefill.handoff_timeout_s
        self.decode = decode_role(self.scheduler, reservation_timeout_s, self._outbox.append)
        self.fetches: Fetches | None = None
        self._early_grants: dict[int, Grant] = {}  # Of prompts whose KV is still being fetched.
        if limits.tiers:
            self.scheduler.use_tiers(
                tiers := TierStore(limits.tiers, self.scheduler.kv.pool, self._reports.disk_failed)
            )
            self.fetches = Fetches(tiers, self.scheduler.kv, cost)
        self._speculator: Speculator | None = None
        if limits.step.speculative_tokens and limits.step.stages == 1:
            self._speculator = Speculator(self.scheduler, limits.draft)
        self.draft_model = self._speculator.model if self._speculator else None
        self._oom_steps = 0
        self._steps_since_oom = 0
        self._unstarted: set[int] = set()  # Requests whose `PrefillStarted` is still to be sent.
        self._idle_confirmation: ConfirmIdle | None = None  # Echoed once no step is running.
        self._status = astuple(Status())  # What the router was last told.

    @property
    def capacity(self) -> WorkerCapacity:
        step, pool, budget = self._limits.step, self._limits.pool, self.scheduler.budget
        return WorkerCapacity(
            cost=budget.cost,
            max_num_seqs=pool.max_num_seqs,
            kv_tokens=pool.kv_tokens,
            chunk_tokens=step.max_batch_prefill_tokens,
            long_prompt_tokens=self._limits.prefill.long_prefill_token_threshold,
            step_budget_s=budget.step_budget_s,
            chunking=step.chunking,
            # KV that is handed off comes with no snapshot, so it cannot be a hit.
            prefix_caching=pool.prefix_caching and not (pool.state_groups and self.role == "decode"),
            kv_windows=tuple(window or 0 for window in pool.group_windows),
            state_tokens=pool.state_groups * pool.state_blocks * pool.block_size,
            stages=step.stages,
            encoder_flop_s=step.encoder.flop_s if step.encoder else 0.0,
            copy_speeds=self._limits.tiers.speeds if self._limits.tiers else CopySpeeds(),
            block_size=pool.block_size,
        )

    @property
    def predicted_s(self) -> float:
        """How long the running steps should take together."""
        return self.scheduler.predicted_s

    @property
    def has_news(self) -> bool:
        return bool(self._outbox)

    @property
    def is_idle(self) -> bool:
        return (
            not (self.scheduler.num_admitted or self.decode.waiting or self.fetches) and self.prefill.is_idle
        )

    @property
    def request_ids(self) -> set[int]:
        return {*self.prefill.request_ids, *self.decode.request_ids, *self._unstarted}

    def handle(self, message: Input, now_s: float) -> None:
        match message:
            case Submit():
                self._submit(message, now_s)
            case Reserve(request, link_id):
                self.decode.submit(Sequence(request), link_id)
                self.decode.admit(now_s)  # The grant need not wait for the running step.
            case Cancel(request_id):
                self._drop(request_id)
            case Reset():
                self._reset()
            case LimitStepTokens(tokens):
                self.scheduler.budget.tokens_beside_streams = tokens
            case ConfirmIdle():
                self._idle_confirmation = message
            case Grant(request_id) if self.fetches and request_id in self.fetches:
                self._early_grants[request_id] = message
            case Grant():
                self.prefill.grant(message)
            case Announce():
                self.decode.reservations.announce(message)
            case FirstToken():
                self.decode.reservations.first_token(message)
            case TransferEnded():
                self.prefill.holds.transfer_ended(message)
                self.decode.reservations.transfer_ended(message)
            case CopyEnded() if self.scheduler.tiers:
                self.scheduler.tiers.copy_ended(message)
                self._reports.report_speed()

    def plan(self, now_s: float) -> Plan:
        """Plans the next step. If it is empty, call again after a message or at `next_deadline_s`."""
        scheduler = self.scheduler
        self.prefill.holds.expire(now_s)
        self.decode.reservations.expire(now_s)
        if self.fetches:
            self.fetches.expire(now_s)
        if scheduler.steps_running and not scheduler.can_all_decode(self.decode.running):
            return []  # Preempting frees nothing until the running step has ended.
        if scheduler.awaits_drafts:
            return []
        if (
            scheduler.steps_running
            and self.draft_model
            and self.draft_model.would_draft(*self._to_draft_for())
        ):
            return []  # It needs the running step's tokens.
        self.decode.schedule_streams(self.prefill.preempt)
        scheduler.batch_cap.update(scheduler.budget.affordable_streams)
        self.decode.admit(now_s)
        # A resumed request that waits for held blocks keeps the granted prompts behind it waiting too.
        while self.decode.waiting and not self._num_running and self.prefill.holds.break_deadlock():
            self.decode.admit(now_s)
        self.decode.schedule_recomputes()
        for sequence in self.prefill.schedule(admitting=not self.decode.waiting):
            self.decode.start_stream(sequence)
        if self._speculator:
            self._speculator.add_drafts(self._rows_with_drafts)
        plan = scheduler.start_step()
        scheduler.budget.drafting_s = 0.0
        if self._unstarted:
            self._report_started(plan)
        return plan

    def plan_draft_step(self) -> Plan:
        """The draft model's next step, which its `commit` ends. If it is empty, it is time for `plan`."""
        return self.draft_model.plan(*self._to_draft_for()) if self.draft_model else []

    def draft_step_out_of_memory(self) -> None:
        """Nothing needs undoing. Drafting pauses, as after any step that ran out."""
        self._steps_since_oom = 0
        self._oom_steps += 1

    def commit(self, samples: list[Sample], step_s: float, now_s: float) -> None:
        """Ends the oldest running step."""
        tokens, cost = self.scheduler.commit(samples)
        for sequence, token in tokens:
            self._outbox.append(token)
            if token.finish_reason:
                self._drop(sequence.id)
            elif sequence.will_hand_off:
                self.prefill.hand_off(sequence, now_s)
        self._recompute_spoiled()
        for sequence in self.prefill.running:
            self.prefill.holds.send_written(sequence)
            self._outbox.append(PrefillProgress(sequence.id, sequence.written_tokens))
        self.learn_from(cost, step_s)

    def out_of_memory(self) -> bool:
        """Undoes the only running step, and makes the next smaller. False if there is no smaller step."""
        budget, batch_cap = self.scheduler.budget, self.scheduler.batch_cap
        sequences, cost = self.scheduler.roll_back()
        self.prefill.roll_back()
        self._recompute_spoiled()
        self._steps_since_oom = 0
        self._oom_steps += 1
        if not cost.is_minimal:
            budget.prefill_ceiling = max(MIN_CHUNK_TOKENS, cost.prefill_tokens // 2)
            self._reports.notice_once(
                "prefill",
                f"out of memory with {cost.prefill_tokens} prompt tokens in a step; retrying with "
                f"{budget.prefill_ceiling}. Lower --max-batch-prefill-tokens to avoid this.",
            )
            return True
        if sequences <= 1:
            return False
        batch_cap.out_of_memory(sequences)
        self._reports.notice_once(
            "decode",
            f"out of memory with {sequences} sequences in a step; running {batch_cap.memory_cap} "
            "and recomputing the rest later. Lower --max-num-seqs to avoid this.",
        )
        while self._num_running > batch_cap.memory_cap:
            stream = self.decode.running[-1] if self.decode.running else None
            preempted_prompt = self.prefill.preempt_running(below=stream.priority_key if stream else None)
            if stream and not preempted_prompt:
                self.decode.preempt(stream)
        return True

    @property
    def next_deadline_s(self) -> float | None:
        waiting = (self.prefill.holds, self.decode.reservations, self.fetches)
        deadlines = (each.next_deadline_s for each in waiting if each is not None)
        return min((each for each in deadlines if each is not None), default=None)

    def take_outbox(self) -> list[Event | Transfer | Copy]:
        scheduler = self.scheduler
        if self._idle_confirmation and not scheduler.steps_running:
            self._outbox.append(self._idle_confirmation)
            self._idle_confirmation = None
        tiers, hits = scheduler.tiers, scheduler.hit_tokens
        if tiers:
            self._outbox += tiers.take_copies()
        if held := scheduler.kv.pool.holdings.take_report():  # Before the last token that it may belong to.
            self._outbox.insert(0, held)
        status = (  # The fields of `Status`. A tuple is cheaper to build, and most often nothing has changed.
            scheduler.num_admitted,
            self.prefill.waiting + len(self.decode.waiting) + len(self.fetches or ()),
            scheduler.kv.pool.in_use,
            self.decode.preemptions,
            self._oom_steps,
            scheduler.draft_tokens,
            scheduler.accepted_draft_tokens,
            scheduler.encoder.encoded_tiles if scheduler.encoder else 0,
            len(tiers.host.slot_of) if tiers else 0,
            len(tiers.disk.slot_of) if tiers else 0,
            *map(hits.__getitem__, TIERS),
        )
        # The status goes first, so that whoever has seen a request end also sees its blocks free.
        taken = [Status(*status), *self._outbox] if status != self._status else self._outbox.copy()
        self._status = status
        self._outbox.clear()
        return taken

    def learn_from(self, cost: StepCost, step_s: float) -> None:
        """Corrects the budget and the batch cap by how long a step took."""
        budget, batch_cap, limits = self.scheduler.budget, self.scheduler.batch_cap, self._limits.step
        budget.observe(cost, step_s)
        if self.draft_model:
            self.draft_model.forget_a_little()
        self._steps_since_oom += 1
        if self._steps_since_oom % RECOVERY_STEPS == 0:
            budget.prefill_ceiling = min(2 * budget.prefill_ceiling, limits.max_batch_prefill_tokens)
            batch_cap.recover_from_out_of_memory()
        if cost.streams and (limits.chunking or not cost.has_prefill):
            batch_cap.observe(cost.streams * limits.stages, step_s)
        self._reports.step_ended(cost, step_s)

    @property
    def _num_running(self) -> int:
        return len(self.prefill.admitted) + len(self.decode.running)

    @property
    def _rows_with_drafts(self) -> int:
        """The most rows that draft tokens may bring a step to."""
        if self._oom_steps and self._steps_since_oom < RECOVERY_STEPS:
            return 0
        return self._limits.step.most_rows(self.scheduler.batch_cap.memory_cap)

    def _to_draft_for(self) -> tuple[list[Sequence], int]:
        """The streams, and the rows to fill. A step with prompt tokens has no drafts."""
        streams = self.decode.running
        has_prefill = not self.prefill.is_idle or any(each.remaining_tokens > 1 for each in streams)
        return streams, 0 if has_prefill else self._rows_with_drafts

    def _recompute_spoiled(self) -> None:
        for sequence in self.scheduler.take_spoiled():
            if sequence in self.decode.running:
                self.decode.preempt(sequence)
            else:
                self.prefill.restart(sequence)

    def _submit(self, submit: Submit, now_s: float) -> None:
        sequence = Sequence(submit.request, will_hand_off=submit.link_id is not None)
        self._unstarted.add(sequence.id)
        if self.fetches is None:
            self._queue(sequence)
        else:
            self.fetches.begin(sequence, submit.lender, now_s, lambda: self._queue(sequence))

    def _queue(self, sequence: Sequence) -> None:
        if not sequence.will_hand_off and (sequence.request.output or self.role == "decode"):
            self.decode.submit(sequence)  # A recompute, as after a preemption.
            return
        self.prefill.submit(sequence)
        if grant := self._early_grants.pop(sequence.id, None):
            self.prefill.grant(grant)

    def _drop(self, request_id: int) -> None:
        if self.fetches:
            self.fetches.cancel(request_id)
            self._early_grants.pop(request_id, None)
        self._unstarted.discard(request_id)
        self.prefill.cancel(request_id)
        self.decode.cancel(request_id)

    def _reset(self) -> None:
        for request_id in sorted(self.request_ids):
            self._drop(request_id)
        self.scheduler.budget.tokens_beside_streams = self._idle_confirmation = None
        self.scheduler.kv.pool.holdings.report_all()
        self._status = astuple(Status())
        self._outbox.append(self._reports.speed)

    def _report_started(self, plan: Plan) -> None:
        started = dict.fromkeys(chunk.request_id for chunk in plan if chunk.request_id in self._unstarted)
        self._outbox.extend(map(PrefillStarted, started))
        self._unstarted.difference_update(started)
