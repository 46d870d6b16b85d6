"""Drops each barrier, wait and fence of a kernel in turn, and finds those that no run misses.

The PTX gets one more parameter, the number of the instruction to skip. It is then decoded once for
all its drops, which takes longer than a small run does.
"""

import itertools
import re
from typing import NamedTuple

from tilec.sim import SimError, run_ptx

SYNCHRONISATION = re.compile(
    r"(?:@(?P<guard>!?[%\w]+)\s+)?\b(?P<instruction>(?P<name>"
    r"(?:bar|barrier)(?:\.warp)?\.(?:sync|arrive)|barrier\.cluster\.\w+|membar|fence\.\w+"
    r"|mbarrier\.(?:arrive(?:\.expect_tx)?|try_wait)|wgmma\.(?:fence|commit_group|wait_group)"
    r"|cp\.async(?:\.bulk)?\.(?:commit_group|wait_group|wait_all|mbarrier)"
    r"|tcgen05\.(?:fence::\w+|wait::\w+|commit|dealloc)"
    r")\b[^;]*;)"
)
# What a missing instruction leads to. Any other error would be a fault of this file.
NOTICED = re.compile(
    "race|deadlock|it needs|wgmma.fence|exits while|nothing has written|mbarrier|cluster barrier"
    "|not acquired|not all allocated"
)
NO_DROP = -1


class Drop(NamedTuple):
    name: str  # The start of the opcode.
    line: int


def with_a_switch(ptx):
    numbers = itertools.count()

    def switched(found):
        guard = found["guard"] or "1"
        code = f"setp.ne.and.u32 %keeps, %dropped, {next(numbers)}, {guard};"
        if found["name"] == "mbarrier.try_wait":  # A dropped one reports success at once.
            code += f" @!%keeps mov.pred {found['instruction'].split()[1]} 1;"
        return f"{code} @%keeps {found['instruction']}"

    start = ".reg .pred %keeps; .reg .u32 %dropped; ld.param.u32 %dropped, [dropped];"
    ptx = re.sub(r"(\.entry[^)]*)(\)[^{]*\{)", rf"\1, .param .u32 dropped\2 {start}", ptx)
    return SYNCHRONISATION.sub(switched, ptx)


def try_drops(ptx, launches):
    """The drops that some launch notices, and the others. A launch is `run_ptx`'s keywords."""
    switched, caught, missed = with_a_switch(ptx), [], []

    def run(launch, number):
        run_ptx(switched, **launch | {"args": [*launch["args"], number]})

    for launch in launches:
        run(launch, NO_DROP)
    for number, found in enumerate(SYNCHRONISATION.finditer(ptx)):
        drop = Drop(found["name"], 1 + ptx.count("\n", 0, found.start()))
        try:
            for launch in launches:
                run(launch, number)
        except SimError as error:
            assert NOTICED.search(error.message), f"{drop}: {error}"
            caught.append(drop)
        else:
            missed.append(drop)
    return caught, missed
