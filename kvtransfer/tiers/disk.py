"""One rank's blocks on disk, a file for each.

    PATH/v1-MODEL/WORKER/RANK/XX/KEY.MARK      "TPKV", the format, a CRC-32 of key and block, and the block

MODEL is a hash of all that decides a block's bytes besides its key, which covers tokens, tenant and adapter.
So any file that passes its check is right, whoever wrote it, and nothing needs a sync or a rename.
"""

import fcntl
import os
import re
import struct
import zlib
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from kvtransfer.tiers.host_memory import Block

FORMAT = 1
_MAGIC = b"TPKV"
_HEADER = struct.Struct("<4sII")
_NAME = re.compile(r"((?:[0-9a-f]{2})+)\.(-?\d{1,19})")
_SAME_USE_S = 60


def model_folder(path: str, fingerprint: str) -> Path:
    return Path(path).expanduser() / f"v{FORMAT}-{fingerprint}"


def claim_worker_number(folder: Path) -> int:
    """The first that no running worker has, so that a new worker finds what an ended one left.

    The claim lasts as long as this process.
    """
    with suppress(OSError):  # The first write will say why.
        _make_private(folder)
        for number in count():
            descriptor = os.open(folder / f"{number}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
            else:
                return number
    return 0


class Disk:
    """Its methods raise `OSError`, for a damaged file too."""

    def __init__(self, folder: Path, worker_number: int, rank: int) -> None:
        self._private, self._folder = folder, folder / str(worker_number) / str(rank)
        self._marks: dict[bytes, int] = {}  # Of the keys that have a file.

    def __contains__(self, key: bytes) -> bool:
        return key in self._marks

    def scan(self, most: int) -> list[tuple[bytes, int]]:
        """Keeps the `most` newest files, and returns their keys and marks, the last to evict first."""
        found = []
        for file in self._folder.glob("*/*"):
            if (name := _NAME.fullmatch(file.name)) and abs(int(name[2])) < 1 << 63:
                written_s = file.stat().st_mtime
                # A prompt's blocks are written in order, and the later are of no use without the earlier.
                found.append((-(written_s // _SAME_USE_S), written_s, bytes.fromhex(name[1]), int(name[2])))
        self._marks = {key: mark for _, _, key, mark in sorted(found)}
        for key in list(self._marks)[most:]:
            self.delete(key)
        return list(self._marks.items())

    def write(self, key: bytes, mark: int, block: Block) -> None:
        self.delete(key)
        path = self._path(key, mark)
        if not path.parent.is_dir():
            _make_private(self._private)
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(_header(key, block))
                file.write(block.data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._marks[key] = mark

    def read(self, key: bytes, into: Block) -> None:
        with self._path(key, self._marks.get(key, 0)).open("rb") as file:
            header, size = file.read(_HEADER.size), file.readinto(into.data)
        if size != into.nbytes or header != _header(key, into):
            self.delete(key)
            raise OSError("a file is damaged")

    def delete(self, key: bytes) -> None:
        if (mark := self._marks.pop(key, None)) is not None:
            self._path(key, mark).unlink(missing_ok=True)

    def _path(self, key: bytes, mark: int) -> Path:
        return self._folder / key[:1].hex() / f"{key.hex()}.{mark}"


def _header(key: bytes, block: Block) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT, zlib.crc32(block.data, zlib.crc32(key)))


def _make_private(folder: Path) -> None:
    """KV gives away the text that it was computed from."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    folder.chmod(0o700)
