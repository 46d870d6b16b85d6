"""The target tables: every number about a chip, and the instruction forms that each one has.

A driver refuses PTX newer than itself, so a kernel asks for the lowest version that covers the
forms it uses. `opt_level` masks rows of `FEATURES`, and does nothing else.
"""

from dataclasses import dataclass

from tilec.ir.errors import TileUnsupportedFeatureError

# The same on every chip.
WARP, WARPGROUP = 32, 128  # Threads.
SCHEDULERS = 4  # Of an SM. Each has its own share of the registers.
REGISTERS_PER_SM, REGISTERS_PER_THREAD = 65536, 255
REGISTER_UNIT = 8  # A thread is given registers in multiples of this.
GRID_LIMITS = (2**31 - 1, 65535, 65535)
TMA_BOX = 256  # The most elements that one copy moves along an axis.
# By the array's rank, the bits of an im2col map's corners and offsets; and its greatest stride.
IM2COL_BITS, IM2COL_STRIDE = {3: 16, 4: 8, 5: 5}, 8
TMA_AXES = 5
TENSOR_COLUMNS, LEAST_COLUMNS = 512, 32  # Of tensor memory: an SM's, and the least for a block.
CLUSTER_BLOCKS = 8  # The most that every GPU with clusters allows.


@dataclass(frozen=True)
class Chip:
    ptx: int  # Ten times the lowest PTX version to ask for.
    block_shared_kb: int  # The most shared memory for one block.
    sm_shared_kb: int  # And for all the blocks of an SM.
    reserved_kb: int  # The driver's own share of that, for each block.
    resident_warps: int  # The most on one SM.
    resident_blocks: int

    def shared_bytes(self, blocks: int) -> int:
        """What each of so many blocks on an SM may use."""
        share = self.sm_shared_kb * 1024 // blocks - self.reserved_kb * 1024
        return min(share, self.block_shared_kb * 1024)

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> tuple[int, str]:
        """The blocks that are resident on an SM, and the resource that stops there being more."""
        warps = -(-threads // WARP)
        warp_registers = max(-(-registers // REGISTER_UNIT), 1) * REGISTER_UNIT * WARP
        warps_by_registers = REGISTERS_PER_SM // SCHEDULERS // warp_registers * SCHEDULERS
        shared_bytes = max(shared_bytes + self.reserved_kb * 1024, 1)
        limits = {
            "threads": self.resident_warps // warps,
            "the number of blocks": self.resident_blocks,
            "registers": warps_by_registers // warps,
            "shared memory": self.sm_shared_kb * 1024 // shared_bytes,
        }
        limit = min(limits, key=limits.__getitem__)
        return limits[limit], limit


CHIPS = {
    50: Chip(60, 48, 64, 0, 64, 32),
    52: Chip(60, 48, 96, 0, 64, 32),
    53: Chip(60, 48, 64, 0, 64, 32),
    60: Chip(60, 48, 64, 0, 64, 32),
    61: Chip(60, 48, 96, 0, 64, 32),
    62: Chip(60, 48, 64, 0, 64, 32),
    70: Chip(64, 96, 96, 0, 64, 32),
    72: Chip(64, 96, 96, 0, 64, 32),
    75: Chip(65, 64, 64, 0, 32, 16),
    80: Chip(70, 163, 164, 1, 64, 32),
    86: Chip(71, 99, 100, 1, 48, 16),
    87: Chip(74, 163, 164, 1, 48, 16),
    89: Chip(78, 99, 100, 1, 48, 24),
    90: Chip(78, 227, 228, 1, 64, 32),
    100: Chip(86, 227, 228, 1, 64, 32),
    103: Chip(88, 227, 228, 1, 64, 32),
    120: Chip(87, 99, 100, 1, 48, 24),
    121: Chip(88, 99, 100, 1, 48, 24),
}
SUPPORTED = tuple(CHIPS)


@dataclass(frozen=True)
class Card:
    """The card that stands for a target in estimates of time. The numbers are published ones."""

    name: str
    multiprocessors: int
    mhz: int
    dram_gb_s: int  # As rated.
    l2_mb: float
    tensor_fmas: int = 0  # Of 16-bit floats into float32, for one SM in each cycle.
    float32_cycles: int = 1  # For which one warp's instruction holds its scheduler's pipe.
    float64_cycles: int = 64
    mma_sync_share: float = 1.0  # Of the tensor cores' rate, that `mma.sync` reaches.
    sustained_share: float = 1.0  # Of that rate, which the card has the power to keep up.
    dram_cycles: int = 600  # The latency of a load, while memory is idle.
    l2_rate: float = 35.5  # Bytes for each SM in each cycle, while all of them read.


# The A100, the H100, the B200 and the RTX 5090 have been checked against published timings. The
# B200's last numbers are inferred from those.
CARDS = {
    50: Card("GTX 750 Ti", 5, 1085, 86, 2),
    52: Card("GTX 980", 16, 1216, 224, 2),
    53: Card("Jetson TX1", 2, 998, 26, 0.25),
    60: Card("P100", 56, 1480, 732, 4, 0, 2, 4),
    61: Card("GTX 1080", 20, 1733, 320, 2),
    62: Card("Jetson TX2", 2, 1300, 60, 0.5),
    70: Card("V100", 80, 1530, 900, 6, 512, 2, 4),
    72: Card("Jetson AGX Xavier", 8, 1377, 137, 0.5, 512, 2),
    75: Card("T4", 40, 1590, 320, 4, 512, 2),
    80: Card("A100", 108, 1410, 2039, 40, 1024, 2, 4, 1.0, 0.9, 552),
    86: Card("RTX 3090", 82, 1695, 936, 6, 256),
    87: Card("Jetson AGX Orin", 16, 1300, 205, 4, 1024),
    89: Card("RTX 4090", 128, 2520, 1008, 72, 256),
    90: Card("H100", 132, 1830, 3352, 50, 2048, 1, 2, 0.629, 0.81, 688, 40.5),
    100: Card("B200", 148, 1860, 7700, 126, 4096, 1, 2, 0.25, 0.7, 800, 60),
    103: Card("B300", 148, 1860, 7700, 126, 4096, 1, 64, 0.25, 0.7, 800, 60),
    120: Card("RTX 5090", 170, 2407, 1792, 96, 256),
    121: Card("GB10", 48, 2400, 273, 24, 512),
}
# Bytes in each cycle, for one SM of any card.
SHARED_RATE, LOAD_RATE, STORE_RATE = 128, 64, 32
SECTOR = 32  # The fewest bytes that move to or from L2.


@dataclass(frozen=True)
class Feature:
    sm: int
    ptx: int = 0
    opt_level: int = 0
    only: tuple[int, ...] = ()  # If only these very chips have it. Their names then end in "a".
    last: int = 1000  # The newest sm on which tilec uses it.


FEATURES = {
    "scoped atomics": Feature(60),
    "float64 atomic add": Feature(60),
    "memory orders": Feature(70),
    "float16 atomic add": Feature(70, 63),
    "bfloat16 atomic add": Feature(90, 78),
    "vector atomics": Feature(90, 81, opt_level=1),
    "cluster scope": Feature(90, 78),
    "clusters": Feature(90, 81, opt_level=3),
    "multicast": Feature(90, 80, opt_level=3, only=(90, 100, 103)),
    "grid dependencies": Feature(90, 78),
    "approximate tanh": Feature(75, 70),
    "float16 fma": Feature(53),
    "bfloat16 fma": Feature(80),
    "tfloat32 conversion": Feature(90),
    "paired conversion": Feature(80),
    "NaN-keeping minimum": Feature(80),
    "three-way minimum": Feature(100, opt_level=1, last=103),  # `ptxas` makes it of two in a row.
    "eviction policies": Feature(80, 74),
    "float8 conversion": Feature(89, 81),
    # Conversions by bit patterns. Pascal has arithmetic on float16 too, but mostly a slow one.
    "packed conversion": Feature(50, opt_level=1),
    "packed float16": Feature(70, opt_level=1),
    "packed bfloat16": Feature(80, opt_level=1),
    "shared reciprocal": Feature(50, opt_level=1),
    "mma m8n8k4": Feature(70, 64, opt_level=1, last=72),
    "mma m16n8k8": Feature(75, 65, opt_level=1),
    "mma m8n8k16": Feature(75, 65, opt_level=1),
    "mma": Feature(80, 70, opt_level=1),
    "mma float8": Feature(89, 84, opt_level=1),
    "ldmatrix": Feature(75, 65, opt_level=1),
    "stmatrix": Feature(90, 78, opt_level=1),
    "loads ahead": Feature(50, opt_level=2),  # Of the iteration that uses them.
    "cp.async": Feature(80, 75, opt_level=2),
    "operands in pieces": Feature(50, opt_level=2),
    "persistent blocks": Feature(90, opt_level=3),
    "neighbours": Feature(90, opt_level=3, last=103),
    "split blocks": Feature(50, opt_level=3),
    "tma": Feature(90, 80, opt_level=3),
    "rounding copies": Feature(90, 80, opt_level=3),  # From float32 to tfloat32, by TMA.
    "tensor maps in memory": Feature(90, 83, opt_level=3),
    "wgmma": Feature(90, 80, opt_level=3, only=(90,)),
    "warp specialisation": Feature(90, 80, opt_level=3, only=(90, 100, 103, 120, 121)),
    "tcgen05": Feature(100, 86, opt_level=3, only=(100, 103)),
    "tcgen05 int8": Feature(100, 86, opt_level=3, only=(100,)),
    "tcgen05 scaled": Feature(100, 87, opt_level=3, only=(100, 103)),
    "scaled mma": Feature(120, 87, opt_level=3, only=(120, 121)),
    "named scale blocks": Feature(103, 88),
    "tcgen05 pairs": Feature(100, 86, opt_level=3, only=(100, 103)),
    # Before it, the tensor cores keep too few digits of a sum of 8-bit floats.
    "full float8 sums": Feature(100),
    # Without it, `ptxas` puts a call beside each copy on chips that have no multicast.
    "tma to own block": Feature(100, 86),
}


@dataclass(frozen=True)
class Target:
    """The tables, as one compilation sees them."""

    sm: int
    opt_level: int = 3

    def __post_init__(self) -> None:
        if self.sm not in CHIPS:
            known = ", ".join(f"sm_{sm}" for sm in CHIPS)
            raise TileUnsupportedFeatureError(f"tilec has no target sm_{self.sm}; it has {known}")

    def has(self, name: str) -> bool:
        feature = FEATURES[name]
        fits = self.sm in feature.only if feature.only else feature.sm <= self.sm <= feature.last
        return fits and self.opt_level >= feature.opt_level

    @property
    def chip(self) -> Chip:
        return CHIPS[self.sm]

    @property
    def card(self) -> Card:
        return CARDS[self.sm]


class UsedFeatures:
    """The forms that a kernel's PTX holds so far, which decide its `.target` and `.version`."""

    def __init__(self, target: Target) -> None:
        self.target, self.has = target, target.has
        self._used: set[Feature] = set()

    def use(self, name: str) -> bool:
        """Like `has`, for a caller that goes on to emit the form if it can."""
        if found := self.has(name):
            self._used.add(FEATURES[name])
        return found

    @property
    def target_name(self) -> str:
        suffix = "a" if any(feature.only for feature in self._used) else ""
        return f"sm_{self.target.sm}{suffix}"

    @property
    def ptx_version(self) -> int:
        return max([self.target.chip.ptx, *(feature.ptx for feature in self._used)])
