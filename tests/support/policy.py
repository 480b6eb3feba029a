"""Drives one real `WorkerPolicy` by hand."""

from dataclasses import fields

from cluster.protocol.messages import Ready, Submit
from cluster.worker.policy import WorkerLimits, WorkerPolicy
from decode_worker.draft_model import DraftLimits
from engine.scheduling.budget import EncoderLimits, StepLimits
from engine.scheduling.cost import CostModel
from engine.scheduling.kv.manager import PoolLimits
from engine.scheduling.plan import sampling_chunks
from engine.scheduling.request import Request, Sample, Token
from prefill_worker.role import PrefillLimits

# About what SmolLM2-135M costs on two cores.
COST = CostModel(step_s=0.010, sequence_s=0.0003, token_s=0.0012, context_s=2e-6, pair_s=5e-7)
DRAFT_COST = CostModel(step_s=5e-4, sequence_s=2e-5, token_s=6e-5, context_s=1e-7, pair_s=2e-8)

DEFAULTS = {
    "max_num_batched_tokens": 4096,
    "max_batch_prefill_tokens": 256,
    "itl_slo_ms": 1e9,
    "dynamic_chunking_smooth_factor": 0.0,
    "kv_blocks": 1024,
    "max_num_seqs": 64,
    "long_prefill_token_threshold": 100,
}


def draft_limits(vocab_size=1 << 30, cost=DRAFT_COST, context_length=4096, **pool):
    return DraftLimits(
        PoolLimits(**{"kv_blocks": 128, "max_num_seqs": 64} | pool), cost, 64, context_length, vocab_size
    )


def limits(sliding_window=None, tiers=None, draft=None, **chosen):
    """`sliding_window` is short for one KV group with that window."""
    chosen = DEFAULTS | {"group_windows": (sliding_window,)} | chosen
    parts = [
        kind(**{field.name: chosen.pop(field.name) for field in fields(kind) if field.name in chosen})
        for kind in (StepLimits, PoolLimits, PrefillLimits)
    ]
    assert not chosen
    return WorkerLimits(*parts, tiers, draft)


def ready(max_links=8, summary="", **chosen):
    capacity = WorkerPolicy("colocated", limits(**chosen), COST).capacity
    return Ready(1, 1, "", 0, summary, capacity, max_links)


def request(id, prompt, max_tokens=1, **more):
    """A number stands for a prompt of that length, which shares nothing with another request's."""
    tokens = range(id * 100_000, id * 100_000 + prompt) if isinstance(prompt, int) else prompt
    return Request(tuple(tokens), max_tokens, id=id, arrival=id, **more)


class Bench:
    """Without a runner, every sampled token is 7 and every step takes what `COST` predicts."""

    def __init__(self, role="colocated", runner=None, draft_runner=None, **chosen):
        cache = getattr(runner, "cache", None)  # A scripted runner has none.
        if cache and (cache.spec.kv_layout.groups > 1 or cache.spec.states):
            layout = cache.spec.kv_layout
            chosen.setdefault("group_windows", layout.group_windows)
            chosen |= {"state_groups": layout.state_groups, "state_blocks": cache.state_blocks}
        if cache and (vision := cache.spec.vision):
            whole = 0 if vision.two_way == "none" else vision.most_tile_tokens
            flop_s = 0.2 / vision.sample.flops  # So a tile takes several slices.
            chosen.setdefault("encoder", EncoderLimits(flop_s, 2 * vision.most_tile_tokens, whole))
        self.policy = WorkerPolicy(role, limits(**chosen), COST)
        self.runner, self.now, self.slowdown = runner, 0.0, 1.0
        self.draft_runner, self.draft_plans = draft_runner, []
        self._sent = []

    def handle(self, message):
        self.policy.handle(message, self.now)

    def submit(self, id, prompt, max_tokens=1, link_id=None, **more):
        self.handle(Submit(request(id, prompt, max_tokens, **more), link_id))

    def step(self):
        """Runs one step, and returns how many tokens each request had in it."""
        self.draft()
        plan = self.policy.plan(self.now)
        if plan:
            shape = [(c.position, len(c.token_ids)) for c in plan if c.token_ids]
            self.last_s = self.slowdown * (COST.shape_s(shape) + self.policy.scheduler.budget.encoder_s)
            self.now += self.last_s
            samples = self.runner.run(plan) if self.runner else [Sample(7) for _ in sampling_chunks(plan)]
            self.policy.commit(samples, self.last_s, self.now)
        return {chunk.request_id: len(chunk.token_ids) for chunk in plan}

    def draft(self):
        while plan := self.policy.plan_draft_step():
            self.draft_plans.append(plan)
            self.now += (step_s := self.policy.draft_model.predicted_s)
            self.policy.draft_model.commit(self.draft_runner.run(plan), step_s)

    def finish(self):
        return list(iter(self.step, {}))

    def finish_overlapped(self):
        """Launches each step before the previous one has ended. Returns how many were launched so."""
        running, ahead = None, 0
        while True:
            if not running:
                self.draft()
            if not ((plan := self.policy.plan(self.now)) or running):
                return ahead
            launched = self.runner.launch(plan, running) if plan else None
            if running:
                self.policy.commit(running.samples(), 0.01, self.now)
            ahead += bool(running and launched)
            running = launched

    def sent(self, kind):
        self._sent += self.policy.take_outbox()
        return [message for message in self._sent if isinstance(message, kind)]

    def tokens(self, id):
        return [token for token in self.sent(Token) if token.request_id == id]

    def samples(self, id):
        return [token.sample for token in self.tokens(id)]

    @property
    def is_clean(self):
        policy = self.policy
        busy = (policy.scheduler.kv.pool.in_use, policy.scheduler.num_admitted, policy.prefill.waiting)
        return not any(busy) and not policy.decode.waiting
