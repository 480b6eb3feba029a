"""The cluster as `GET /v1/cluster` shows it. Pure."""

from dataclasses import asdict
from typing import Any

from cluster.balancer import Balancer
from cluster.messages import Status
from cluster.router import Router
from cluster.supervisor import Post, Supervisor


def describe(router: Router, supervisor: Supervisor, balancer: Balancer, now_s: float) -> dict[str, Any]:
    totals, layout, posts = router.totals, supervisor.layout, supervisor.occupied

    def worker(post: Post) -> dict[str, Any]:
        seat, member = post.seat, router.members.get(post.seat.worker_id)
        return {
            "id": seat.worker_id,
            "role": post.role,
            "pinned": bool(member and member.pinned),
            "state": post.state,
            "pid": post.pid,
            "rank_pids": [post.pids.get(rank) for rank in range(seat.parallel.ranks)],
            "tensor_parallel_size": seat.parallel.tensor,
            "pipeline_parallel_size": seat.parallel.pipeline,
            "node": seat.node and seat.node.address,
            "device": layout.device,
            "kv_blocks_total": member.ready.kv_blocks_total if member else 0,
            **asdict(member.status if member else Status()),
            "prompt_queue_ms": round(member.unread_us * member.pace.chunk_drift / 1000) if member else 0,
            "links": len(router.links.of(seat.worker_id)) if member else 0,
            "restarts": max(0, post.launches - 1),
            "last_error": post.error,
        }

    in_pools = any(post.role != "colocated" for post in posts)
    return {
        "mode": ("disaggregated" if in_pools else "colocated") if layout.adaptive and posts else layout.mode,
        "adaptive": layout.adaptive,
        "wanted_workers": supervisor.size,
        "workers": [*map(worker, posts)],
        "kv_transfers": {
            "completed": totals.transfers_completed,
            "failed": totals.transfers_failed,
            "bytes": totals.transfer_bytes,
        },
        "placements": {route: totals.routes[route] for route in ("local", "handoff")},
        "refusals": totals.refusals,
        "role_changes": [
            {
                "seconds_ago": round(now_s - each.at_s, 1),
                "worker": each.worker_id,
                "role": each.role,
                "reason": each.reason,
            }
            for each in reversed(balancer.changes)
        ],
        "resumes": totals.resumes.total(),
        "unplaced_requests": router.unplaced,
    }
