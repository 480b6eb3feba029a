"""Works out what each rank is told when it is launched."""

import dataclasses
import secrets

from cluster.calls import UpdateWeights
from cluster.control.layout import Node, WorkerSlot
from cluster.control.supervisor import Supervisor
from cluster.controller.config import ControllerConfig
from cluster.controller.gateway import Gateway
from cluster.launchers import Launcher, address_of_node
from cluster.protocol.worker_config import WorkerConfig
from kvtransfer.routes import most_routes

_LATE_BY_TIMEOUTS = 3


class RankConfigs:
    def __init__(
        self,
        config: ControllerConfig,
        supervisor: Supervisor,
        gateway: Gateway,
        launcher: Launcher,
        address: str,
    ) -> None:
        """`address` is the controller's."""
        self._config, self._supervisor, self._gateway = config, supervisor, gateway
        self._launcher, self._address = launcher, address
        self.revisions = [config.model]
        self.link_secret = secrets.token_hex(16)

    def add_revision(self, update: UpdateWeights) -> int:
        self.revisions.append(dataclasses.replace(self.revisions[0], **dataclasses.asdict(update)))
        return len(self.revisions) - 1

    def for_launch(self, slot: WorkerSlot, times_steps: bool) -> list[tuple[WorkerConfig, Node]]:
        """Each rank's, with a new token that the gateway will take."""
        return [
            (self._of_rank(slot, rank, node, times_steps), node) for rank, node in enumerate(slot.rank_nodes)
        ]

    def _of_rank(self, slot: WorkerSlot, rank: int, node: Node, times_steps: bool) -> WorkerConfig:
        layout = self._supervisor.layout
        model = self.revisions[self._supervisor.slot_states[slot.worker_id].revision]
        sending = slot.initial_role == "prefill"
        peer = layout.topology.parallel("decode" if sending else "prefill")
        engine_config, timeouts, apart = self._config.engine_config, self._config.timeouts, self._config.apart
        # A later worker must take every request that was admitted, or not start.
        if agreed_context := self._supervisor.max_model_len:
            engine_config = dataclasses.replace(engine_config, max_model_len=agreed_context)
        routes = most_routes(model.spec, slot.parallel, peer, sending)
        return WorkerConfig(
            id=slot.worker_id,
            role=layout.role_for_limits(slot),
            model=model,
            engine_config=engine_config,
            device=layout.device,
            cores=node.cores // layout.ranks_by_node[node],
            ranks_on_node=layout.ranks_by_node[node],
            ranks_on_gpu=layout.ranks_on_gpu(node),
            links=layout.max_links(slot),
            late_timeout_s=_LATE_BY_TIMEOUTS * timeouts.worker_timeout_s,
            host=address_of_node(self._launcher, node),
            controller_address=self._address,
            controller_token=self._gateway.invite(
                slot.worker_id, rank, is_leader=rank == slot.parallel.leader
            ),
            link_secret=self.link_secret,
            times_steps=times_steps,
            parallel=slot.parallel,
            rank=rank,
            context_is_agreed=bool(agreed_context),
            silence_timeout_s=timeouts.worker_timeout_s,
            claim_timeout_s=apart.claim_timeout_s if apart else 0.0,
            routes_per_link=routes,
        )
