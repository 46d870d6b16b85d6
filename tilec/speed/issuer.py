"""Joins the work of the warp that issues `tcgen05.mma` with that of the warps that use its results.

A cubin does not say which mbarrier guards which product. So the two are taken to overlap as jobs
do that nothing orders: well, unless they are about equally long.
"""

from dataclasses import replace
from typing import Literal

from tilec.codegen.target import SHARED_RATE
from tilec.codegen.timing import ISSUED, OVERLAP, SHARED, Stretch

Role = Literal["in step", "unpacks", "reads", "other"]


def beside_an_issuer(own: list[tuple[Role, Stretch]], products: list[Stretch]) -> list[Stretch]:
    """`own` has the computing warps' stretches, each with what it does for the products."""
    if not products:
        return [x for _, x in own]
    most = max(products, key=lambda x: x.trips)
    issued = {
        unit: sum(x.trips * x.busy.get(unit, 0) for x in products) for unit in (ISSUED, SHARED)
    }
    # Loops that keep step with the products, as a softmax or the unpacking of weights, carry them.
    readers = [x for role, x in own if role in ("in step", "unpacks")]
    if readers:
        trips = sum(x.trips for x in readers)
        each = {unit: cycles / trips for unit, cycles in issued.items()}
        return [_carrying(x, role, each, most) if x in readers else x for role, x in own]
    # Otherwise a tile is written out while the next is summed, and only the last is waited for.
    tiles = max((x.trips for role, x in own if role == "reads"), default=1)
    writing = sum(x.trips * x.latency for _, x in own) * (1 - 1 / max(tiles, 1))
    behind = max(writing - max(issued.values()), 0)
    found = [replace(x, trips=min(x.trips, 1)) for _, x in own]
    return [*found, *products, Stretch(1, behind)]


def _carrying(reader: Stretch, role: Role, each: dict[str, float], feed: Stretch) -> Stretch:
    busy, overlap = {**reader.busy, ISSUED: each[ISSUED]}, OVERLAP["free"]
    # The issuer's loop has counted the copies into shared memory too.
    busy[SHARED] = busy.get(SHARED, 0) + each[SHARED] - reader.loaded / SHARED_RATE
    latency = (reader.latency**overlap + max(each.values()) ** overlap) ** (1 / overlap)
    waits = feed.waits
    if waits and not feed.apart and role != "unpacks":  # Only the products hold a stage.
        waits = 1 / (1 / waits + 1 - each[ISSUED] / latency)
    return replace(reader, latency=latency, busy=busy, waits=waits, apart=feed.apart)
