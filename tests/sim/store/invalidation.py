"""Chunks that turn wrong, and that an audit invalidates at once, whatever the store is doing."""

import errno
import os
from contextlib import suppress
from unittest.mock import patch

from ucm.store import chunk
from ucm.store.compression import stored
from ucm.store.core.disk.files import ChunkFiles
from ucm.store.core.remote.tier import name_of
from ucm.store.features.invalidation import Invalidator
from ucm.store.key_file import open_codec


def spoil(slot, length):
    payload = slot[chunk.HEADER_BYTES :][:length]
    payload[:] = b"\xee" * length


def forged(data, key, codec):
    """Return the same chunk with other bytes, and a checksum or a tag that fits them."""
    with suppress(chunk.Damaged, chunk.UnknownKey):
        slot = memoryview(bytearray(chunk.expanded_size(len(data))))
        spoil(slot, stored.decode(codec, memoryview(data), slot, key).length)
        with stored.encode(codec, slot, chunk.is_compressed(data)) as encoded:
            return bytes(encoded)
    return data


def read_only(world, seconds):
    """Return a patch under which no file can be written or deleted for so long."""
    until = world.time + seconds
    world.write_error = errno.EROFS
    world.writes_fail_until = until
    delete = ChunkFiles.delete

    def refuse(files, key):
        if world.time < until:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return delete(files, key)

    return patch.object(ChunkFiles, "delete", refuse)


def make_read_only(sim, seconds):
    sim._stack.enter_context(read_only(sim.world, seconds))


def invalidate_chunks(sim):
    """This fault spoils and invalidates the chunks that are held, and some that are at rest."""
    choose = sim.random
    servers = [server for server in sim.world.hosts.values() if server and not server.dead]
    if not servers:
        return
    caches = [server.service.cache for server in servers]
    files = {bytes.fromhex(file.stem): file for file in sorted(sim.folder.glob("disk*/*/*/*.ucm"))}
    in_memory = [each for cache in caches for each in cache.memory.chunks.values()]
    at_rest = [*files, *(each.key for each in in_memory)]
    keys = [each.key for each in in_memory if each.ref_count]
    keys += choose.sample(at_rest, min(len(at_rest), 20))

    codec = open_codec(sim.tiers.key_file)
    remote = sim.world.remote.values
    for key in keys:
        if key in files:
            files[key].write_bytes(forged(files[key].read_bytes(), key, codec))
        if name_of(key, codec) in remote:
            remote[name_of(key, codec)] = forged(remote[name_of(key, codec)], key, codec)
    holders = [holder for s in servers if s.adopted_pool for holder in s.adopted_pool.holders]
    adopted = {each for holder in holders for each in holder.chunks}
    for server in servers:
        cache = server.service.cache
        for each in filter(None, map(cache.memory.chunks.get, keys)):
            if each.length and not each.leases and each not in adopted:  # No hit rests on it.
                spoil(cache.memory.slot(each), each.length)
        invalidator = server.service.feature(Invalidator)
        invalidator.invalidate(keys)
        # No engine will tell a new store of these again, so they go into the folders at once.
        for write in invalidator.invalidations.writers():
            write()
    trouble = choose.choice(["none", "read-only", "hang"])
    if trouble == "read-only":
        make_read_only(sim, choose.choice([1, 5]))
    elif trouble == "hang":
        sim.hang_mount()
