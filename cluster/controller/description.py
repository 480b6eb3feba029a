"""Takes a snapshot of the router, the supervisor and the role balancer. Pure."""

from copy import deepcopy
from dataclasses import replace

from cluster.control.role_balancer import RoleBalancer
from cluster.control.supervisor import SlotState, Supervisor
from cluster.routing.router import Router
from cluster.snapshot import ClusterSnapshot, WeightsSnapshot, WorkerSnapshot


def take_snapshot(
    router: Router, supervisor: Supervisor, balancer: RoleBalancer, weights: WeightsSnapshot, now_s: float
) -> ClusterSnapshot:
    layout = supervisor.layout
    workers = [_worker_snapshot(slot_state, router) for slot_state in supervisor.occupied]
    mode = layout.mode
    if layout.adaptive and workers:
        mode = "colocated" if all(worker.role == "colocated" for worker in workers) else "disaggregated"
    running, waiting = router.count_requests()
    return ClusterSnapshot(
        taken_s=now_s,
        mode=mode,
        adaptive=layout.adaptive,
        device=layout.device,
        wanted_workers=supervisor.size,
        workers=workers,
        role_changes=list(balancer.changes),
        totals=deepcopy(router.totals),
        weights=weights,
        running_requests=running,
        waiting_requests=waiting,
        unplaced_requests=router.unplaced,
        adapters=tuple(router.adapters.by_name),
        adapter_slots=router.adapters.slots,
        deaths=tuple(supervisor.deaths),
    )


def _worker_snapshot(slot_state: SlotState, router: Router) -> WorkerSnapshot:
    slot = slot_state.slot
    snapshot = WorkerSnapshot(
        id=slot.worker_id,
        role=slot_state.role,
        state=slot_state.state,
        parallel=slot.parallel,
        node_address=slot.node.address if slot.node else None,
        rank_pids=[slot_state.pids.get(rank) for rank in range(slot.parallel.ranks)],
        restarts=max(0, slot_state.launches - 1),
        last_error=slot_state.error,
        revision=slot_state.revision,
    )
    worker = router.workers.get(slot.worker_id)
    if not worker:
        return snapshot
    return replace(
        snapshot,
        ready=worker.ready,
        status=worker.status,
        role_is_pinned=worker.role_is_pinned,
        queued_prefill_s=worker.queued_prefill_us * worker.speed.chunk_drift / 1e6,
        links=len(router.links.of(worker.id)),
        generated_tokens=worker.generated_tokens,
    )
