"""Tile IR to tile IR: the rewrites that depend on the target, and come before any schedule."""

import math
from collections.abc import Iterator

from tilec.codegen.analysis.cluster import Split, alike_if
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import bytes_of
from tilec.codegen.prepare.clusters import split_blocks
from tilec.codegen.prepare.early_loads import load_early
from tilec.codegen.prepare.fusion import fuse_products
from tilec.codegen.prepare.legalise import legalise
from tilec.codegen.prepare.operands import cut_operands
from tilec.codegen.prepare.overlap import overlap_products
from tilec.codegen.prepare.pages import gather_pages
from tilec.codegen.prepare.persistence import has_equal_blocks, loop_over_grid
from tilec.codegen.prepare.prefetch import prefetch_indices, prefetch_streams, unguard_streams
from tilec.codegen.prepare.rounding import round_in_copies
from tilec.codegen.prepare.scaled import for_scaled_instructions
from tilec.codegen.prepare.weights import weights_first
from tilec.codegen.program import GridSize, Options
from tilec.codegen.target import CLUSTER_BLOCKS, Target
from tilec.ir import ops
from tilec.ir.bits import padded_shape
from tilec.ir.core import Kernel, Op
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.large_tiles import split_large_tiles
from tilec.ir.passes.padding import pad_tiles
from tilec.ir.passes.pieces import has_axes
from tilec.ir.passes.scales import apply_scales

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
FILLING_SPLITS = {GridSize.HALF: (2,), GridSize.QUARTER: (2, 4)}


def prepared_forms(kernel: Kernel, options: Options) -> Iterator[list[KernelInfo]]:
    """Forms of a kernel that compete, and then others for when none of their schedules fits."""
    if scaled := for_scaled_instructions(kernel, Target(options.sm, options.opt_level)):
        yield from _forms_of(scaled, options, may_shrink=False)
    for forms in _forms_of(apply_scales(kernel), options, may_shrink=True):
        yield [*filter(None, map(_with_rounding_copies, forms)), *forms]


def _with_rounding_copies(info: KernelInfo) -> KernelInfo | None:
    if not (kernel := round_in_copies(info)):
        return None
    info = KernelInfo(kernel, info.options, info.split)
    return KernelInfo(turned, info.options, info.split) if (turned := weights_first(info)) else info


def _forms_of(kernel: Kernel, options: Options, *, may_shrink: bool) -> Iterator[list[KernelInfo]]:
    forms, whole = _Forms(kernel, options), Split()
    target, may_split = forms.target, forms.target.has("split blocks") and not options.plain_grid
    if may_split and (asked := options.num_ctas or 1) > 1 and target.has("clusters"):
        shared, split = split_blocks(forms.fused, min(asked, CLUSTER_BLOCKS), may_exchange=True)
        if split.blocks > 1:
            yield forms.with_persistent(shared, split)
        whole = Split(1, split.obstacle or "no schedule for its pieces fits shared memory")
    plain = forms.with_persistent(forms.fused, whole)
    if may_split and options.num_ctas is None:
        if _has_workspace(plain[0].kernel):
            yield forms.without_workspace()
        else:
            plain += forms.for_idle_multiprocessors(plain[0])
    yield plain + forms.for_a_second_block(plain[0])
    for tile_bytes in LARGEST_TILES if may_shrink else ():
        yield [forms.finished(forms.cut(forms.fused, tile_bytes, tile_bytes * 3 // 4), whole)]


class _Forms:
    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.fused, self.options = fuse_products(kernel), options
        self.target = Target(options.sm, options.opt_level)
        if self.target.has("cp.async"):
            self.fused = gather_pages(self.fused)
        self.room = self.target.chip.shared_bytes(1)

    def cut(
        self, kernel: Kernel, tile_bytes: int = LARGEST_TILES[0], operand_bytes: int = 0
    ) -> Kernel:
        """With no tile, and no product's operands, above these sizes."""
        operand_bytes = operand_bytes or self.room
        if self.target.has("operands in pieces"):
            stage_bytes = self.room // (LEAST_STAGES if self.target.has("cp.async") else 2)
            kernel = cut_operands(kernel, self.options, min(stage_bytes, operand_bytes))
        kernel = split_large_tiles(kernel, tile_bytes, operand_bytes)
        return loop_over_grid(kernel) if _has_workspace(kernel) else kernel

    def finished(self, kernel: Kernel, split: Split) -> KernelInfo:
        kernel = eliminate_dead_code(legalise(pad_tiles(kernel), self.target))
        info = KernelInfo(kernel, self.options, split)
        for reorder in REORDERINGS:
            if reordered := reorder(info):
                info = KernelInfo(reordered, self.options, split)
        return info

    def with_persistent(self, kernel: Kernel, split: Split) -> list[KernelInfo]:
        """A kernel as it is, and as a persistent one if a producer could gain by that."""
        options, info = self.options, self.finished(kernel := self.cut(kernel), split)
        is_large = options.grid_size is GridSize.LARGE and not options.plain_grid
        loops = any(map(info.flow.loops_around, info.products))
        # Larger clusters do not divide the SMs evenly, so some would have to wait for a place.
        if not (is_large and loops and split.blocks <= 2 and self.target.has("persistent blocks")):
            return [info]
        if not has_equal_blocks(info):
            return [info]
        is_free = options.num_ctas is None and split.blocks == 1
        if is_free and self.target.has("neighbours") and not _reads_its_writes(info):
            paired = eliminate_dead_code(loop_over_grid(kernel, with_a_neighbour=True))
            if any(op.kind is alike_if for op in paired.body.walk()):
                return [info, self.finished(paired, Split(2, are_neighbours=True))]
        return [info, self.finished(loop_over_grid(kernel), split)]

    def for_a_second_block(self, plain: KernelInfo) -> list[KernelInfo]:
        """With no producer, a pipeline of two stages has only one in flight. Halves give three."""
        has, stage_bytes = self.target.has, self.target.chip.shared_bytes(2) // LEAST_STAGES
        is_multistage = has("cp.async") and not has("warp specialisation")
        if not (is_multistage and has("operands in pieces")) or _has_workspace(plain.kernel):
            return []
        if self.options.grid_size is not GridSize.LARGE or not all(map(_is_light, plain.products)):
            return []
        coarse = self.cut(self.fused)
        fine = cut_operands(coarse, self.options, stage_bytes)
        return [] if fine is coarse else [self.finished(fine, plain.split)]

    def without_workspace(self) -> list[KernelInfo]:
        """Tiles that are too large for one block's registers may fit those of several."""
        tiles = (x for op in self.fused.body.walk() for x in op.results if has_axes(x))
        sizes = (math.prod(padded_shape(x.shape)) * x.dtype.itemsize for x in tiles)
        blocks = min(max(sizes, default=0) // LARGEST_TILES[0], CLUSTER_BLOCKS)
        shared, split = split_blocks(self.fused, blocks, may_exchange=self.target.has("clusters"))
        found = self.with_persistent(shared, Split(split.blocks)) if split.blocks > 1 else []
        return [info for info in found if not _has_workspace(info.kernel)]

    def for_idle_multiprocessors(self, plain: KernelInfo) -> list[KernelInfo]:
        """The blocks exchange nothing, so no sum is cut in one grid and whole in another."""
        found = []
        for blocks in FILLING_SPLITS.get(self.options.grid_size, ()):
            if any(map(plain.flow.loops_around, plain.products)):
                shared, split = split_blocks(self.fused, blocks, may_exchange=False)
                found += [self.finished(self.cut(shared), split)] if split.blocks == blocks else []
        return found


def _is_light(product: Op) -> bool:
    """Whether its sums leave registers for a second block, and for its own operands."""
    return bytes_of(product.result) <= LARGEST_TILES[0] // 2


def _has_workspace(kernel: Kernel) -> bool:
    return any(op.kind is ops.scratch for op in kernel.body.walk())


def _reads_its_writes(info: KernelInfo) -> bool:
    """Then a block that repeats its neighbour's work, past the grid's end, would race with it."""
    return any(op.results and info.arrays.is_written(op["array"]) for op in info.accesses)
