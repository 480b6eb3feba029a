"""The cluster's part of `GET /v1/cluster`. Its keys are a released interface, so each is written out."""

from typing import Any

from cluster.protocol.messages import TIERS
from cluster.snapshot import ClusterSnapshot, WorkerSnapshot


def cluster_json(snapshot: ClusterSnapshot) -> dict[str, Any]:
    totals, weights = snapshot.totals, snapshot.weights
    return {
        "mode": snapshot.mode,
        "adaptive": snapshot.adaptive,
        "wanted_workers": snapshot.wanted_workers,
        "workers": [_worker_json(worker, snapshot.device) for worker in snapshot.workers],
        "controller": {"pid": snapshot.controller_pid, "epoch": snapshot.epoch},
        "weights": {
            "revision": weights.revision,
            "source": weights.name,
            "commit": weights.commit,
            "update": weights.state,
            "error": weights.error,
        },
        "kv_transfers": {
            "completed": totals.transfers_completed,
            "failed": totals.transfers_failed,
            "bytes": totals.transfer_bytes,
        },
        "placements": {"local": totals.routes["local"], "handoff": totals.routes["handoff"]},
        "cache_hit_tokens": {tier: totals.hit_tokens[tier] for tier in TIERS},
        "refusals": totals.refusals,
        "role_changes": [
            {
                "seconds_ago": round(snapshot.taken_s - change.at_s, 1),
                "worker": change.worker_id,
                "role": change.role,
                "reason": change.reason,
            }
            for change in reversed(snapshot.role_changes)
        ],
        "resumes": totals.resumes.total(),
        "unplaced_requests": snapshot.unplaced_requests,
    }


def _worker_json(worker: WorkerSnapshot, device: str) -> dict[str, Any]:
    status = worker.status
    return {
        "id": worker.id,
        "role": worker.role,
        "pinned": worker.role_is_pinned,
        "state": worker.state,
        "pid": worker.pid,
        "rank_pids": worker.rank_pids,
        "tensor_parallel_size": worker.parallel.tensor,
        "pipeline_parallel_size": worker.parallel.pipeline,
        "expert_parallel": worker.parallel.expert,
        "dp_attention": worker.parallel.data,
        "node": worker.node_address,
        "device": device,
        "kv_blocks_total": worker.kv_blocks_total,
        "running": status.running,
        "waiting": status.waiting,
        "kv_blocks_in_use": status.kv_blocks_in_use,
        "host_blocks_total": worker.ready.host_blocks_total if worker.ready else 0,
        "host_blocks_in_use": status.host_blocks_in_use,
        "disk_blocks_total": worker.ready.disk_blocks_total if worker.ready else 0,
        "disk_blocks_in_use": status.disk_blocks_in_use,
        "preemptions": status.preemptions,
        "oom_steps": status.oom_steps,
        "guesses": status.draft_tokens,
        "right_guesses": status.accepted_draft_tokens,
        "encoded_tiles": status.encoded_tiles,
        "prompt_queue_ms": round(1000 * worker.queued_prefill_s),
        "links": worker.links,
        "revision": worker.revision,
        "restarts": worker.restarts,
        "last_error": worker.last_error,
    }
