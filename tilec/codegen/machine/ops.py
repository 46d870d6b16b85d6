"""The ops that machine IR adds to tile IR, in the order in which its passes bring them in."""

from tilec.codegen.layout.access import ACCESSES
from tilec.codegen.machine.types import AddressesType, SharedType
from tilec.ir import dtypes, ops
from tilec.ir.core import Effect, Op, OpDef
from tilec.ir.types import TileType


def _statement(declaration: str, effect: Effect = Effect.OTHER, **defaults: object) -> OpDef:
    return OpDef(declaration, lambda op: [], effect=effect, defaults=defaults)


def _plain(op: Op) -> TileType:
    return TileType(op.operands[0].dtype, op.operands[0].shape)


def _given(op: Op) -> TileType:
    found: TileType = op.attrs["type"]
    return found


def _int32(op: Op) -> TileType:
    return TileType(dtypes.int32)


def _swizzled(op: Op) -> SharedType:
    return SharedType.of(op["x"].dtype, op.attrs["swizzled"])


# Global memory. `access` says how the tile lies there. Nothing writes an array that is `read_only`.
GLOBAL = {kind: kind.refined(f"global.{kind}", "access", "read_only") for kind in ACCESSES}
load, store, gather, scatter, atomic, atomic_cas = GLOBAL.values()
# Elements whose numbers differ only in the `equal_bits` are known to have one result.
UNIFORM = {x: x.refined(f"uniform.{x}", "equal_bits") for x in (ops.lt, ops.le, ops.floordiv)}

# Shared memory. With `fence`, the async proxy may read what `to_shared` wrote. With a `layout`, it
# takes its tile in that one. For `owner`, see `thread.code`.
_UNSET = dict.fromkeys(("buffer", "owner", "layout"))
to_shared = OpDef("to_shared(x; swizzled, fence)", _swizzled, defaults=_UNSET)
from_shared = OpDef("from_shared(x)", _plain)
# Any of `reshape`, `permute` and `broadcast`, by its map to the bits of `x`.
view = OpDef("view(x; bits, type)", _given, base=ops.reshape)


_UNPADDED = {"extents": None}


def _product(declaration: str) -> OpDef:
    return OpDef(declaration, lambda op: op["acc"].type, pinned=True, defaults=_UNPADDED)


# Products, each as its `MmaChoice` says. An `mma_sync` does the steps along K from `start` up to
# `stop`. A `wgmma` only starts its product.
mma_fma = _product("mma_fma(a, b, acc; choice)")
mma_sync = _product("mma_sync(a, b, acc, *scales; choice, start, stop)")
wgmma = _product("wgmma(a, b, acc; choice)")
PRODUCTS = (mma_fma, mma_sync, wgmma)
# Waits until only the last `pending` products are in flight. The results among `tiles` pass through
# it, so that nothing can read them early; those at the positions `copied` move to other registers.
# The tiles in shared memory are those that the products have now finished reading.
wgmma_wait = OpDef(
    "wgmma_wait(*tiles; pending)",
    lambda op: [x.type for x in op.rest if not isinstance(x.type, SharedType)],
    effect=Effect.OTHER,
    defaults={"copied": ()},
)

# A pipeline, whatever its protocol. The producer does `acquire`, the copies and `commit`. The
# consumer does `wait`, reads each `stage_tile`, and does `release`. Each steps round the stages.
acquire = _statement("pipeline.acquire(; pipeline)")
_COPY = "pipeline, tile, access, check_bounds"
copy_window = _statement(f"pipeline.copy_window(enabled, array, *index; {_COPY})")
copy_gather = _statement(f"pipeline.copy_gather(enabled, array, mask, *index; {_COPY})")
# One box by TMA, to `offset` in the stage. It lands in every block whose rank differs from this
# one's only in the bits of `multicast`.
copy_box = _statement(
    "pipeline.copy_box(array, enabled, offset, *corner; pipeline, map, multicast)", eviction=None
)
promise_below = _statement("promise_below(x, limit, enabled)")  # For the simulator to check.
commit = _statement("pipeline.commit(; pipeline)", in_prologue=False, tma_bytes=0)
# With a single stage, `pending` later groups of copies may stay in flight, or with None, none.
# Other ops may do its work, or order what a release would: then it `is_implied`.
wait = _statement("pipeline.wait(; pipeline, pending)", is_implied=False)
stage_tile = OpDef(
    "pipeline.tile(; pipeline, type)",
    _given,
    effect=Effect.OTHER,
    defaults={"tile": None, "column": 0},  # Where in the stage: in shared, or in tensor memory.
)
# Where warps write a stage themselves, or a product does.
stage_to_fill = OpDef(
    "pipeline.tile_to_fill(; pipeline, type)", _given, effect=Effect.OTHER, defaults={"column": 0}
)
write_stage = _statement("write_stage(target, x; swizzled)")
idle = _statement("pipeline.idle(; pipeline)")  # The products so far have finished with its stages.
release = _statement("pipeline.release(; pipeline)", is_implied=False)
leave = _statement("pipeline.leave(; pipeline)")  # A release that tells no one: see `in_step`.
COPIES = (copy_window, copy_gather)
FILLING = (acquire, *COPIES, copy_box, stage_to_fill, commit)
# Around a loop whose copies run ahead. A `fresh` pipeline starts at its first stage.
open_ = _statement("pipeline.open(; pipeline, fresh)")
close = _statement("pipeline.close(; pipeline)")
# In place of `release`, to stay one stage behind; and after such a loop, to catch up.
release_previous = _statement("pipeline.release_previous(; pipeline)", is_implied=False)
release_last = _statement("pipeline.release_last(; pipeline)", is_implied=False)
RELEASES = (release, release_previous, release_last)
hold = _statement("pipeline.hold(; pipeline)")  # Steps on, and leaves the stage to `release_last`.
# Repeats the last `wait`. That passes at once, but ptxas moves nothing across it.
wait_again = _statement("pipeline.wait_again(; pipeline)")
# Its block is given the tile in shared memory, and stores it. With a `layout`, each warp does so.
store_later = _statement("store_later(tile; swizzled, layout)")
# Its blocks run at once, each on the warps of one of `partitions`. Unless `entry_registers` is
# None, each thread starts with so many, and then takes its partition's share.
specialise = _statement("specialise(; partitions, entry_registers)")

# What the protocols are made of. Addresses and phases are int32 scalars.
address = OpDef("address(; buffer)", _int32)
warp_number = OpDef("warp_number()", _int32)  # Within its partition.
map_bits = OpDef("map_bits(x; layout)", _int32)
# The first coordinate of a window. That of a far one stays outside the array.
window_start = OpDef("window_start(extent, index; size)", _int32)
# The tile at `offset + index * unit` in a buffer. For `owner` and `touch`, see `thread.code`.
stage = OpDef("stage(index; buffer, offset, unit, owner, type)", _given, pinned=True)
touch = _statement("touch(; buffer, writes, owner, finishes)")
reserve = _statement("reserve(; buffer)")  # No other buffer may have its bytes until here.
barrier = _statement("barrier()")
schedule_fence = _statement("schedule_fence()")  # It does nothing, but ptxas keeps the order.
warp_sync = _statement("warp_sync()", ends_reads=False)  # If so, it is only for a load's stage.
proxy_fence = _statement("proxy_fence()")
elect = _statement("elect(; of_each_warp)")  # One thread runs its block.

# Taking turns. Any barrier that the buffers in `reads` need must come before the turn.
first_turn, last_turn = _statement("first_turn()"), _statement("last_turn()")
await_turn, pass_turn = _statement("await_turn(; reads)"), _statement("pass_turn()")


def _locate(declaration: str) -> OpDef:
    return OpDef(declaration, lambda op: AddressesType(op["target"].dtype, op["target"].shape))


# Each thread copies its part of the tile in `layout`, `vector` bits at a time.
_LOCATE = "access, check_bounds, layout, vector, padding"
locate_window = _locate(f"locate_window(target, enabled, array, *index; {_LOCATE})")
locate_gather = _locate(f"locate_gather(target, enabled, array, mask, *index; {_LOCATE})")
cp_async = _statement("cp_async(addresses)")
cp_async_commit = _statement("cp_async_commit()")
cp_async_wait = _statement("cp_async_wait(; pending)")
cp_async_wait_all = _statement("cp_async_wait_all()")
cp_async_arrive = _statement("cp_async_arrive(mbarrier)")  # Once this thread's copies have landed.

mbarrier_init = _statement("mbarrier_init(; buffers, counts)")
mbarrier_wait = _statement("mbarrier_wait(mbarrier, phase)", across_blocks=False)
mbarrier_arrive = _statement("mbarrier_arrive(mbarrier, enabled)")  # Once for each warp.
mbarrier_expect = _statement("mbarrier_expect(mbarrier; bytes)")

# In a cluster. These reach the blocks whose ranks differ from this one's only in the bits `ranks`.
rank = OpDef("rank()", _int32)
cluster_arrive, cluster_wait = (
    _statement("cluster_arrive()", relaxed=True),
    _statement("cluster_wait()"),
)
# Once for each warp.
arrive_at_peers = _statement("arrive_at_peers(mbarrier, enabled; ranks)", only_first=False)
arrive_at_others = _statement("arrive_at_others(mbarrier; ranks)")  # For a thread that runs alone.
send = _statement("send(x, address, mbarrier; ranks)")  # A dense tile, counted on the mbarrier.

tma_load = _statement(
    "tma_load(array, enabled, target, mbarrier, *corner; map, multicast, in_pairs)", eviction=None
)
tma_store = _statement(
    "tma_store(array, tile, offset, *corner; map, by_warps)", Effect.WRITE, eviction=None
)
tma_commit = _statement("tma_commit()")
tma_wait_read = _statement("tma_wait_read()")  # Until the stores have read their tiles.
tma_wait_written = _statement("tma_wait_written()")
prefetch_maps = _statement("prefetch_maps()")
acquire_map = _statement("acquire_map(array; map)")

# Tensor memory. A product adds to `acc` if that has `begun`, and otherwise overwrites it.
tcgen05_mma = _statement("tcgen05_mma(a, b, acc, begun, *scales; choice, in_pairs)", extents=None)
tcgen05_commit = _statement("tcgen05_commit(mbarrier; in_pairs, to_both)")
# It waits until it has read tensor memory, unless a later wait does so: then that `is_implied`.
from_tensor = OpDef(
    "from_tensor(x; layout)",
    _plain,
    effect=Effect.OTHER,
    defaults=_UNPADDED | {"is_implied": False},
)
to_tensor = _statement("to_tensor(target, x; layout)")
# Multiplies a sum by `x`, a few registers at a time, or unless it `scales`, sets it to `x`.
update_sum = _statement("update_sum(target, x; layout, extents, scales)")
TENSOR_MOVES = (from_tensor, to_tensor, update_sum)
# Every warp writes all the scales, as each quarter of the lanes needs them.
scales_to_tensor = _statement("scales_to_tensor(target, x; layout)")
tensor_wait_stores = _statement("tensor_wait_stores()")  # Those of the three ops that write.
tensor_tile = OpDef("tensor_tile(address; type)", _given)
tensor_allocate = _statement("tensor_allocate(; buffer, columns, in_pairs)")
tensor_address = OpDef("tensor_address(; buffer)", _int32, effect=Effect.OTHER)
tensor_free = _statement("tensor_free(address; columns, in_pairs)")
tensor_fence_before = _statement("tensor_fence_before()")
tensor_fence_after = _statement("tensor_fence_after()")

# Changes of layout, from the operand's to the result's; see `layout.exchange`.
select = OpDef("select(x)", _plain)
shuffle = OpDef("shuffle(x)", _plain)
exchange = OpDef("exchange(x; buffer)", _plain)  # Only the first copy of each element is used.
# These use each of their `buffers` in turn.
BUFFERED = {x: x.refined(f"block.{x}", "buffers") for x in (ops.reduce, ops.scan, ops.print_)}
reduce, scan, print_ = BUFFERED.values()
# Its block holds reductions that share their waits, so all their `buffers` are in use at once.
abreast = OpDef("abreast(; buffers)", lambda op: [x.type for x in op.blocks[0].results])
# These pass their tile through `buffers`, which holds one or none; see `layout.indexing`.
INDEXING = {x: x.refined(f"block.{x}", "buffers") for x in (ops.flip, ops.take, ops.scatter_add)}
flip, take, scatter_add = INDEXING.values()
