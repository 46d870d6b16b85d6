"""Tile IR to tile IR: the rewrites that depend on the target, and come before any schedule."""

from collections.abc import Iterator

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.prepare.early_loads import load_early
from tilec.codegen.prepare.fusion import fuse_products
from tilec.codegen.prepare.legalise import legalise, loop_over_grid
from tilec.codegen.prepare.overlap import overlap_products
from tilec.codegen.prepare.prefetch import prefetch_indices, prefetch_streams, unguard_streams
from tilec.codegen.program import Options
from tilec.codegen.target import Target
from tilec.ir import ops
from tilec.ir.core import Kernel
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.large_tiles import split_large_tiles

LARGEST_TILES = (128 * 1024, 32 * 1024, 8 * 1024)  # In bytes. Larger ones go through a workspace.
# Each gives None if it has nothing to do.
REORDERINGS = (overlap_products, unguard_streams, prefetch_indices, prefetch_streams, load_early)


def prepared_forms(kernel: Kernel, options: Options) -> Iterator[KernelInfo]:
    """The kernel with ever smaller tiles, for when no schedule of one form fits the target."""
    fused, target = fuse_products(kernel), Target(options.sm, options.opt_level)
    for tile_bytes in LARGEST_TILES:
        kernel = split_large_tiles(fused, tile_bytes)
        if any(op.kind is ops.scratch for op in kernel.body.ops):
            kernel = loop_over_grid(kernel)
        info = KernelInfo(eliminate_dead_code(legalise(kernel, target)), options)
        for reorder in REORDERINGS:
            info = KernelInfo(reordered, options) if (reordered := reorder(info)) else info
        yield info
