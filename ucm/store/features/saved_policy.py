"""Keeps what the eviction policy has learned, so that a restart does not set it back to LRU."""

import os

from msgspec import msgpack

from ucm.store.core.eviction.levels import Worths
from ucm.store.core.eviction.policy import Policy
from ucm.store.core.eviction.reuse_model import Knowledge
from ucm.store.kept_file import KeptFile

FILE = "policy"
MAX_FILE_BYTES = 16 << 20

Learned = tuple[Knowledge, Knowledge]  # By memory, and by the disk.


def keep_learned(folder: str, policy: Policy[bytes], worths: Worths[bytes]) -> KeptFile[Learned]:
    def pack() -> bytes:
        return msgpack.encode((policy.knowledge(), worths.knowledge()))

    def adopt(learned: Learned) -> None:
        policy.adopt(learned[0])
        worths.adopt(learned[1])

    path = os.path.join(folder, FILE)
    return KeptFile(path, MAX_FILE_BYTES, pack, msgpack.Decoder(Learned).decode, adopt)
