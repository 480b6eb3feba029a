"""One request as `/v1/requests` shows it: where it was placed, its stages, and why it was slow or failed."""

from collections.abc import Iterator
from typing import Any

from cluster.timeline import Interruption, PlacementReport, RoutePrediction, Stage, Timeline
from twinpool.serving.admission import RequestContext

_INTERRUPTIONS: dict[Interruption, str] = {
    "death": "its worker died or froze",
    "drain": "its worker was drained",
    "handoff": "its hand-off failed",
    "quarantine": "its worker was cleared for a suspect to run alone",
    "slow_client": "its client did not read",
    "controller": "the controller was replaced",
    "connection": "its worker could not reach its front end",
    "preemption": "its reservation went to a stream of higher priority",
}


def summary(call: RequestContext, now_s: float) -> dict[str, Any]:
    return {
        "id": call.id,
        "reply_id": call.reply_id,
        "tenant": call.tenant.name or None,
        "route": call.route,
        "status": call.status if call.ended_s else None,
        "reason": call.reason,
        "seconds_ago": round(now_s - call.arrived_s, 1),
        "prompt_tokens": call.prompt_tokens,
        "cached_tokens": call.cached_tokens,
        "completion_tokens": call.completion_tokens,
        "ttft_ms": None if (ttft_s := call.ttft_s) is None else ms(ttft_s),
        "longest_gap_ms": ms(call.longest_itl_s),
        "total_ms": ms((call.ended_s or now_s) - call.arrived_s),
    }


def explanation(call: RequestContext, now_s: float, ttft_slo_ms: float, itl_slo_ms: float) -> dict[str, Any]:
    end_s = call.ended_s or now_s
    return summary(call, now_s) | {
        "why": list(_findings(call, end_s, ttft_slo_ms, itl_slo_ms)),
        "refusal": call.refusal and _placement(call.refusal),
        "choices": [_choice(timeline, call.arrived_s, end_s) for timeline in call.timelines],
    }


def ms(seconds: float) -> float:
    return round(1000 * seconds, 1)


def _findings(call: RequestContext, end_s: float, ttft_slo_ms: float, itl_slo_ms: float) -> Iterator[str]:
    if call.reason:
        yield call.reason
    if call.ended_s and call.status == 499:
        yield "Its client left before the end."
    if not call.timelines:
        return
    slowest = max(call.timelines, key=lambda each: each.first_token_s or end_s)
    first_s = slowest.first_token_s or end_s
    if ms(first_s - call.arrived_s) > ttft_slo_ms:
        waited = f"It waited {ms(first_s - call.arrived_s):,.0f} ms for its first token"
        yield f"{waited}, against an SLO of {ttft_slo_ms:,.0f} ms. {_longest_wait(call, slowest, first_s)}"
    stages = [stage for timeline in call.timelines for stage in timeline.stages(end_s)]
    yield from dict.fromkeys(
        f"It left {stage.worker_id} during {stage.name}, because {_INTERRUPTIONS[stage.interrupted_by]}."
        for stage in stages
        if stage.interrupted_by
    )
    if ms(call.longest_itl_s) > itl_slo_ms:
        pause = (
            f"Its longest ITL was {ms(call.longest_itl_s):,.0f} ms, against an SLO of {itl_slo_ms:,.0f} ms."
        )
        yield f"{pause} {_cause_of_pause(stages, call.longest_itl_s)}"


def _longest_wait(call: RequestContext, timeline: Timeline, first_s: float) -> str:
    uncached = call.prompt_tokens - call.cached_tokens
    waits = [(timeline.arrived_s - call.arrived_s, "receiving and tokenizing it")]
    for stage in timeline.stages(first_s):
        where = {
            "queue": f"waiting in the queue of {stage.worker_id or 'the router'}",
            "prefill": f"the prefill of {uncached:,} tokens on {stage.worker_id}",
        }.get(stage.name, f"the hand-off to {stage.worker_id}")
        waits.append((min(stage.end_s, first_s) - stage.start_s, where))
    seconds, where = max(waits)
    return f"The largest part, {ms(seconds):,.0f} ms, went to {where}."


def _cause_of_pause(stages: list[Stage], pause_s: float) -> str:
    if any(stage.interrupted_by for stage in stages):
        return "A stream pauses while it is placed again."
    for stage in stages:
        if stage.name == "transfer" and stage.end_s - stage.start_s > pause_s / 2:
            return f"Its second token waited for the transfer to {stage.worker_id}."
    workers = ", ".join(dict.fromkeys(stage.worker_id for stage in stages if stage.name == "decode"))
    return f"A step on {workers} ran long, or the stream was preempted there."


def _choice(timeline: Timeline, arrived_s: float, end_s: float) -> dict[str, Any]:
    marks = {
        "queue_ms": timeline.started_s,
        "ttft_ms": timeline.first_token_s,
        "transferred_ms": timeline.received_s,
    }
    return {
        "placement": timeline.placement and _placement(timeline.placement),
        "actual": {name: at_s and ms(at_s - timeline.arrived_s) for name, at_s in marks.items()},
        "resumes": timeline.resumes,
        "last_workers": timeline.workers,
        "stages": [
            {
                "stage": stage.name,
                "worker": stage.worker_id or None,
                "start_ms": ms(stage.start_s - arrived_s),
                "end_ms": ms(stage.end_s - arrived_s),
                "interrupted_by": stage.interrupted_by,
            }
            for stage in timeline.stages(end_s)
        ],
    }


def _placement(placement: PlacementReport) -> dict[str, Any]:
    return {
        **_route(placement.chosen),
        "reason": placement.reason,
        "other_route": placement.alternative and _route(placement.alternative),
    }


def _route(report: RoutePrediction) -> dict[str, Any]:
    return {
        "route": report.route,
        "prefill_on": report.prefill_worker_id,
        "decode_on": report.decode_worker_id,
        "kv_source": report.kv_source,
        "kv_reason": report.kv_reason,
        "predicted": {
            "queue_ms": ms(report.queue_s),
            "ttft_ms": ms(report.ttft_s),
            "gap_ms": ms(report.itl_s),
            "cached_tokens": report.cached_tokens,
        },
    }
