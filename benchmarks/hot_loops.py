"""Spills and bank conflicts in the loops where a workload spends its time.

    python -m benchmarks.hot_loops [--only NAME ...] [--arch sm_100]

Spills are read from the cubin for the real size. Conflicts are the simulator's count at the small
size, under the real size's schedule, on the source lines of innermost loops. A kernel with no loop
is hot throughout.
"""

import argparse
from dataclasses import dataclass

import tilec as ct
from benchmarks import sass
from benchmarks.compare import add_case_options, chosen_cases
from benchmarks.workloads import EVERY, real
from tests.codegen.helpers import grids_as
from tilec.ir.analysis.flow import is_loop, nested
from tilec.ir.core import Kernel


@dataclass(frozen=True)
class Faults:
    spills: int  # Instructions that reach local memory.
    bank_conflicts: int


def hot_lines(kernel: Kernel) -> set[tuple[str, int]]:
    loops = (op for op in kernel.body.walk() if sum(map(is_loop, nested(op))) == is_loop(op) == 1)
    code = [op for loop in loops for op in nested(loop)] or kernel.body.walk()
    return {(op.loc.filename, op.loc.line) for op in code if op.loc}


def faults(name: str, sm: int) -> Faults:
    large, small = real(name, sm), EVERY[name]().filled()
    compiled = ct.compile(large.kernel, large.args, f"sm_{sm}", grid=large.grid)
    program = sass.disassemble(compiled.cubin)
    hot = set().union(*program.loops()) or range(len(program.code))
    with ct.profile(f"sim:sm_{sm}") as simulator, grids_as(compiled.options.grid_size):
        ct.launch(None, small.grid, small.kernel, small.args)
    small.check()
    lines = hot_lines(compiled._variant.optimised)
    return Faults(
        sum(program.code[i].name in ("LDL", "STL") for i in hot),
        sum(x.bank_conflicts for line, x in simulator.lines.items() if line in lines),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    for name, sm in chosen_cases(parser.parse_args()):
        print(f"{name} sm_{sm}: {faults(name, sm)}", flush=True)


if __name__ == "__main__":
    main()
