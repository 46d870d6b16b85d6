"""Tile IR to tile IR: the rewrites that depend on the target, and come before any schedule."""

from collections.abc import Iterator

from tilec.codegen.analysis.cluster import Split
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import bytes_of
from tilec.codegen.prepare.clusters import split_blocks
from tilec.codegen.prepare.early_loads import load_early
from tilec.codegen.prepare.fusion import fuse_products
from tilec.codegen.prepare.legalise import legalise
from tilec.codegen.prepare.operands import cut_operands
from tilec.codegen.prepare.overlap import overlap_products
from tilec.codegen.prepare.persistence import loop_over_grid
from tilec.codegen.prepare.prefetch import prefetch_indices, prefetch_streams, unguard_streams
from tilec.codegen.prepare.weights import weights_first
from tilec.codegen.program import Options
from tilec.codegen.target import CLUSTER_BLOCKS, Target
from tilec.ir import ops
from tilec.ir.core import Kernel
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.large_tiles import split_large_tiles
from tilec.ir.passes.pieces import has_axes

LARGEST_TILES = (128 * 1024, 32 * 1024, 8 * 1024)  # In bytes. Larger ones go through a workspace.
# Each gives None if it has nothing to do.
REORDERINGS = (
    weights_first,
    overlap_products,
    unguard_streams,
    prefetch_indices,
    prefetch_streams,
    load_early,
)
LEAST_STAGES = 3  # That hide the latency of a load.


def prepared_forms(kernel: Kernel, options: Options) -> Iterator[KernelInfo]:
    """The best form of a kernel, and then others for when none of its schedules fits the target."""
    fused, target = fuse_products(kernel), Target(options.sm, options.opt_level)
    room, whole = target.chip.shared_bytes(1), Split()
    stage_bytes = room // (LEAST_STAGES if target.has("cp.async") else 2)

    def prepared(kernel: Kernel, split: Split, tile_bytes: int, operand_bytes: int) -> KernelInfo:
        if target.has("operands in pieces"):
            kernel = cut_operands(kernel, options, min(stage_bytes, operand_bytes))
        kernel = split_large_tiles(kernel, tile_bytes, operand_bytes)
        if _has_workspace(kernel):
            kernel = loop_over_grid(kernel)
        info = KernelInfo(eliminate_dead_code(legalise(kernel, target)), options, split)
        for reorder in REORDERINGS:
            info = KernelInfo(reordered, options, split) if (reordered := reorder(info)) else info
        return info

    may_split = target.has("split blocks") and not options.plain_grid
    if may_split and (options.num_ctas or 1) > 1 and target.has("clusters"):
        shared, split = split_blocks(fused, target, min(options.num_ctas or 1, CLUSTER_BLOCKS))
        if split.blocks > 1:
            yield prepared(shared, split, LARGEST_TILES[0], room)
        whole = Split(1, split.obstacle or "no schedule for its pieces fits shared memory")
    first = prepared(fused, whole, LARGEST_TILES[0], room)
    if may_split and options.num_ctas is None and _has_workspace(first.kernel):
        # Tiles that are too large for one block's registers may fit those of several.
        largest = max(bytes_of(x) for op in fused.body.walk() for x in op.results if has_axes(x))
        shared, split = split_blocks(
            fused, target, min(largest // LARGEST_TILES[0], CLUSTER_BLOCKS)
        )
        if split.blocks > 1:
            info = prepared(shared, Split(split.blocks), LARGEST_TILES[0], room)
            yield from [] if _has_workspace(info.kernel) else [info]
    yield first
    for tile_bytes in LARGEST_TILES:
        yield prepared(fused, whole, tile_bytes, tile_bytes * 3 // 4)


def _has_workspace(kernel: Kernel) -> bool:
    return any(op.kind is ops.scratch for op in kernel.body.walk())
