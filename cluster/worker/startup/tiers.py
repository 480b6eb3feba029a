"""Opens a rank's host memory and disk, and learns where the worker's other ranks lend theirs."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.rank_group import RankGroup
from cluster.worker.startup.model import LoadedModel
from engine.execution.kv_cache import KVCache
from engine.scheduling.tiers.copies import Peer, TierLimits
from kvtransfer.channel import LinkSettings
from kvtransfer.tiers.copier import Copier
from kvtransfer.tiers.disk import Disk, claim_worker_number, model_folder


@dataclass(frozen=True)
class OpenTiers:
    copier: Copier
    peer: Peer
    files: list[tuple[bytes, int]]  # What an earlier worker left on the disk.


def open_tiers(
    config: WorkerConfig,
    limits: TierLimits,
    loaded: LoadedModel,
    cache: KVCache,
    links: LinkSettings,
    ranks: RankGroup,
) -> OpenTiers:
    model = loaded.model
    # All that decides a block's bytes, besides its key and the rank's shard.
    identity = (
        replace(config.model.spec, lora=None),
        loaded.weights_id,
        loaded.dtype,
        model.quantization,
        model.kernels.attention.layout,
    )
    disk, files = None, []
    if path := config.engine_config.kv_disk_path:
        folder = model_folder(path, _digest(identity, config.parallel).hex()[:16])
        (number,) = ranks.groups.all_reduce_max(claim_worker_number(folder) if config.shard.is_leader else 0)
        disk = Disk(folder, int(number), config.rank)
        with suppress(OSError):  # The first write will say why.
            files = disk.scan(limits.disk_blocks)
    secret = _digest(identity, config.link_secret)
    copier = Copier(cache.storage, config.shard, links.kernels, limits.host_blocks, disk, config.host, secret)
    addresses = [
        each.split() for each in ranks.exchange("lender", f"{config.host} {copier.lender.port}", config.shard)
    ]
    peer = Peer(
        tuple(host for host, _ in addresses), tuple(int(port) for _, port in addresses), config.parallel
    )
    return OpenTiers(copier, peer, files)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
