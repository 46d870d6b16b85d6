"""Runs random kernels, and prints one line for each that fails."""

import argparse
import itertools
import sys
import time
import traceback

from tests.random_kernels.campaign import case, is_uneven
from tests.random_kernels.check import failures, shrink
from tests.random_kernels.generate import FAMILIES, family_of, generate


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser("python -m tests.random_kernels", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:100", help="A:B, or one seed")
    parser.add_argument("--device", nargs="+", default=["interpreter"])
    parser.add_argument("--opt-level", nargs="+", type=int, default=[None])
    parser.add_argument("--family", choices=FAMILIES, help="by default each in turn")
    parser.add_argument("--spread", action="store_true", help="each seed's case of the campaign")
    parser.add_argument("--uneven", action="store_true", help="extents that are no powers of two")
    parser.add_argument(
        "--assemble",
        action="store_true",
        help="fail on a note from ptxas, and try a second schedule",
    )
    parser.add_argument("--show", action="store_true", help="print kernels and tracebacks")
    parser.add_argument("--shrink", action="store_true", help="cut down and print what fails")
    options = parser.parse_args()
    targets = list(itertools.product(options.device, options.opt_level))
    failed, started = 0, time.monotonic()
    for seed in options.seeds:
        family = options.family or family_of(seed)
        if options.spread:
            usual, *targets = case(seed)
            family = options.family or usual
        program = generate(family, seed, options.uneven or is_uneven(seed))
        found = failures(program, targets, options.assemble)
        failed += bool(found)
        if found and options.shrink:
            program = shrink(program, found[0], options.assemble)
            found = failures(program, targets, options.assemble) or found
        if options.show or (found and options.shrink):
            print(program)
        for failure in found:
            if options.show and failure.error:
                traceback.print_exception(failure.error, file=sys.stdout)
            print(f"--family {family} --seeds {seed}  {failure}", flush=True)
    print(f"{failed} of {len(options.seeds)} kernels failed, in {time.monotonic() - started:.1f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
