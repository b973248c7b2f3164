"""The threads that read experts. They sleep on a pipe, and each takes the most urgent read that nobody has claimed."""

from llvmlite import ir
from numba import int64

from bypath.backends.cpu.kernels.isa import I32, I64, call
from bypath.backends.cpu.kernels.matmul import lay_out
from bypath.backends.cpu.kernels.memory import ADDRESS, Address, BytePointer, bytes_at, kernel, primitive, struct_at
from bypath.backends.cpu.kernels.structs import ExpertCache
from bypath.backends.cpu.kernels.threads import add, decrement_from, observe
from bypath.backends.cpu.sizes import DISK_BLOCK

MOST_READ_BYTES = 2**30  # one read moves under 2 GiB
ATTEMPTS = 3  # a signal can interrupt a read from a network's file system

cache_at = struct_at(ExpertCache)


def _pipe_call(name: str) -> Address:
    def emit(builder: ir.IRBuilder, descriptor: ir.Value, data: ir.Value, count: ir.Value) -> ir.Value:
        return call(builder, name, I64, builder.trunc(descriptor, I32), data, count)

    return primitive(int64, int64, BytePointer, int64)(emit)


_read, _write = _pipe_call("read"), _pipe_call("write")


@primitive(int64, int64, int64, BytePointer, int64, int64)
def _pread(builder: ir.IRBuilder, function: ir.Value, descriptor: ir.Value, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(I64, [I32, ADDRESS, I64, I64])
    return builder.call(
        builder.inttoptr(function, signature.as_pointer()), [builder.trunc(descriptor, I32), *arguments]
    )


@kernel
def wake_readers(cache: Address, experts: int) -> None:
    """Wake the readers that this many new experts can keep busy, and at least one."""
    _write(cache.pipe_in, cache.wake_bytes, min(cache.readers, 1 + 3 * experts))


def serve_reads(address: int, staging: int) -> None:
    cache = cache_at(bytes_at(address))
    while not observe(cache.is_closed):
        index = 0
        while index < observe(cache.shared_length):
            slot = cache.slots[observe(cache.queue + index)]
            left, index = observe(slot.unclaimed), index + 1
            if left:
                # The slot's fields are read only now: they cannot change while a read of it is held.
                if decrement_from(slot.unclaimed, left):
                    if not _fill(cache, slot, slot.bank.reads[slot.bank.read_count - left], bytes_at(staging)):
                        slot.has_failed = 1
                    add(slot.unfinished, -1)
                index = 0
        _read(cache.pipe_out, bytes_at(staging), 1)


@kernel
def _fill(cache: Address, slot: Address, read: Address, staging: Address) -> bool:
    """A packed expert goes straight into its slot. A GGUF file's rows pass through `staging`, some tiles at a time."""
    start, target = read.offset + slot.member * read.stride, bytes_at(slot.address)
    if not read.tiles_at_once:
        return _read_all(cache, read.descriptor, target, start, read.size)
    matrix = read.matrix
    file_tile_bytes = read.size // matrix.tiles
    for first in range(0, matrix.tiles, read.tiles_at_once):
        tiles, offset = min(read.tiles_at_once, matrix.tiles - first), start + first * file_tile_bytes
        before = offset % DISK_BLOCK
        if not _read_all(cache, read.descriptor, staging, offset - before, before + tiles * file_tile_bytes):
            return False
        lay_out(matrix, target + (matrix.offset + first * matrix.tile_bytes), staging + before, tiles)
    return True


@kernel
def _read_all(cache: Address, descriptor: int, target: Address, offset: int, size: int) -> bool:
    """It asks for whole disk blocks, which `target` must have room for."""
    done, failures, rounded = 0, 0, (size + DISK_BLOCK - 1) // DISK_BLOCK * DISK_BLOCK
    while done < size and failures < ATTEMPTS:
        count = _pread(cache.pread, descriptor, target + done, min(rounded - done, MOST_READ_BYTES), offset + done)
        done, failures = done + max(count, 0), failures + (count <= 0)
    return done >= size
