"""How much CPU time the simulator takes, on Triton's PTX (install the `peers` extra).

Run it from the repository's root: `python -m benchmarks.sim_speed`.
"""

import time

from rich.box import MARKDOWN
from rich.console import Console
from rich.table import Table

from tests.sim.reference.triton_cases import build

WORKLOADS = {
    "big_mma": "matmul 512x512x512, fp16, mma.sync",
    "big_wgmma": "matmul 512x512x512, fp16, wgmma",
    "big_tma": "matmul 512x512x512, fp16, wgmma and TMA",
    "big_fma": "matmul 512x512x512, fp32, FMA",
    "specialised_ring": "matmul 150x168x328, producer warp",
    "attention_sm80": "causal attention 2x256x64, mma.sync",
    "softmax": "softmax 8x781",
}
REPEATS = 3


def cpu_milliseconds(name: str, check: bool, decode: bool) -> float:
    """The best of some runs. A comment makes the text new, so that it is decoded again."""
    times = []
    for repeat in range(REPEATS):
        case = build(name)
        case.ptx += f"// {repeat}\n" * decode
        start = time.process_time()
        case.run(check=check)
        times.append(time.process_time() - start)
        if not case.error() <= case.tolerance:
            raise SystemExit(f"{name} gave a wrong result")
    return 1000 * min(times)


def main() -> None:
    table = Table("CPU ms", "New text, checks on", "Checks on", "Checks off", box=MARKDOWN)
    for name, title in WORKLOADS.items():
        settings = [(True, True), (True, False), (False, False)]
        table.add_row(title, *(f"{cpu_milliseconds(name, *s):.0f}" for s in settings))
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
