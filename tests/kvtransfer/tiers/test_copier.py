"""Real copies between a pool, host memory, files and a peer's socket."""

import os
import resource
import shutil
import signal
import stat
from contextlib import ExitStack, closing
from queue import SimpleQueue

import pytest
import torch

from engine.distributed.parallel import Parallel, Shard
from engine.execution.kv_cache import KVCache
from engine.kernels.reference import ReferenceKernels
from engine.models.spec import ModelSpec
from engine.scheduling.tiers.copies import Copy, Peer
from kvtransfer.tiers import disk as disk_module
from kvtransfer.tiers.copier import Copier
from kvtransfer.tiers.disk import Disk, claim_worker_number, model_folder

CPU = torch.device("cpu")
SPEC = ModelSpec("llama", "float32", 64, 64, 64, 4, 4, 16, 0.0, True, 512, (None,) * 3, ())
KEYS, SLOTS, BLOCKS = (b"a" * 33, b"b" * 33, b"c" * 36), (2, 0, 3), (5, 1, 2)


class Rank:
    def __init__(self, folder, shard=None, secret=b"secret", dtype=torch.bfloat16):
        shard = shard or Shard(SPEC)
        self.storage = KVCache(shard.spec, 8, dtype, CPU).storage.normal_()
        self.disk = Disk(model_folder(folder, "model"), 0, shard.rank)
        self.files = self.disk.scan(100)
        self.copier = Copier(
            self.storage, shard, ReferenceKernels(CPU, dtype), 4, self.disk, "127.0.0.1", secret
        )

    def run(self, kind, keys=KEYS, slots=SLOTS, blocks=BLOCKS, **more):
        ended = SimpleQueue()
        self.copier.start(Copy(1, kind, keys, slots, blocks, marks=(7, -(2**63) + 1, 0), **more), ended.put)
        return ended.get(timeout=30)

    def kept(self):
        assert not self.run("store").failed and not self.run("write").failed
        return self.storage[:, :, BLOCKS].clone()

    def loaded(self):
        self.run("load", blocks=(0, 3, 4))
        return self.storage[:, :, (0, 3, 4)]


@pytest.fixture
def new_rank(tmp_path):
    with ExitStack() as stack:

        def new(name="one", **options):
            stack.enter_context(closing((rank := Rank(tmp_path / name, **options)).copier))
            return rank

        yield new


def files_in(folder):
    return sorted(each for each in folder.rglob("*") if each.is_file())


def peer_of(ranks):
    return Peer(
        ("127.0.0.1",) * len(ranks), tuple(each.copier.lender.port for each in ranks), Parallel(len(ranks))
    )


def test_blocks_come_back_from_the_disk_after_a_restart_and_only_their_owner_can_read_them(
    new_rank, tmp_path
):
    blocks, later = new_rank().kept(), new_rank()
    assert dict(later.files) == dict(zip(KEYS, (7, -(2**63) + 1, 0), strict=True))
    assert not later.run("read").failed and torch.equal(later.loaded(), blocks)
    assert stat.S_IMODE((tmp_path / "one/v1-model").stat().st_mode) == 0o700
    assert {stat.S_IMODE(each.stat().st_mode) for each in files_in(tmp_path)} == {0o600}
    later.run("write", keys=(b"d",), slots=(0,), deleted=KEYS[:2])
    assert len(files_in(tmp_path)) == 2 and len(later.disk.scan(1)) == len(files_in(tmp_path)) == 1


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "another key's", "another format", "gone"])
def test_a_damaged_file_fails_alone(new_rank, tmp_path, damage, monkeypatch):
    (rank := new_rank()).kept()
    other, file, _ = files_in(tmp_path)
    data = file.read_bytes()
    file.write_bytes(
        {
            "flipped": data[:-1] + bytes([data[-1] ^ 1]),
            "cut": data[:-1],
            "another key's": other.read_bytes(),
            "another format": data[:4] + bytes([disk_module.FORMAT + 1]) + data[5:],
        }.get(damage, b"")
    )
    if damage == "gone":
        file.unlink()
    ended = rank.run("read")
    assert ended.failed == (1,) and ended.problem.startswith("cannot read") and not file.exists()


def test_a_full_disk_leaves_no_part_of_a_file_and_a_missing_folder_is_made_again(new_rank, tmp_path):
    (rank := new_rank()).kept()
    shutil.rmtree(tmp_path / "one")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        ended = rank.run("write")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (ended.failed, ended.problem) == ((0, 1, 2), "cannot write: File too large") and not files_in(
        tmp_path
    )
    assert not rank.run("write").failed and len(files_in(tmp_path)) == 3


def test_running_workers_claim_folders_of_their_own(tmp_path):
    assert [claim_worker_number(tmp_path / "kv") for _ in range(3)] == [0, 1, 2]
    assert claim_worker_number(model_folder(os.devnull, "model")) == 0


@pytest.mark.parametrize(("lending", "borrowing"), [(1, 1), (2, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_pull_between_any_tensor_parallel_sizes(new_rank, lending, borrowing, on_disk):
    lenders = [new_rank(shard=Shard(SPEC, Parallel(lending), rank)) for rank in range(lending)]
    whole = torch.cat([each.kept() for each in lenders], dim=3)
    for lender in lenders if on_disk else ():
        lender.run("store", keys=(b"x", b"y", b"z"))
    pulled = []
    for rank in range(borrowing):
        borrower = new_rank("other", shard=Shard(SPEC, Parallel(borrowing), rank))
        assert borrower.run("probe", (b"?", *KEYS), (), peer=peer_of(lenders)).failed == (0,)
        assert borrower.run("pull", (*KEYS, b"?"), (*SLOTS, 1), peer=peer_of(lenders)).failed == (3,)
        pulled.append(borrower.loaded())
    assert torch.equal(torch.cat(pulled, dim=3), whole)


def test_nothing_is_lent_to_another_cluster_or_model(new_rank):
    (lender := new_rank()).kept()
    assert new_rank("other", secret=b"other").run("pull", peer=peer_of([lender])).failed == (0, 1, 2)
