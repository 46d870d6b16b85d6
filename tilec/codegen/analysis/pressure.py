"""How many registers a kernel's tiles need at once."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import accumulate

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import VIEWS, bytes_of, size_of, through_views
from tilec.ir import ops
from tilec.ir.core import Op, Value


def peak(changes: Mapping[int, int]) -> int:
    """The greatest running total, given the change at each position."""
    return max(accumulate(changes[at] for at in sorted(changes)), default=0)


def _is_passed_on(info: KernelInfo, value: Value) -> bool:
    maker, users = value.producer, info.real_users(value)
    is_near = maker and all(info.flow.block_of[x] is info.flow.block_of[maker] for x in users)
    return bool(maker and maker.kind.elementwise and len(users) == 1 and is_near)


class Pressure:
    """For each tile: the positions at which it is made and last used, and its 32-bit words."""

    def __init__(self, info: KernelInfo) -> None:
        self.info = info
        self.lives: dict[Value, tuple[int, int, int]] = {}
        operands = (op[name] for op in info.products for name in "ab")
        # The steps from a load to an operand are taken a few elements at a time.
        steps = (info.feeding(x) for x in operands if info.is_worth_converting_once(x))
        self._fleeting = {x for step in steps for x in step if _is_passed_on(info, x)}
        for op in info.flow.ops:
            loops = info.flow.loops_around(op)
            for value in () if op.kind in VIEWS else op.results:
                self._add(value, info.end_of(op), loops)
            for value in op.blocks[-1].args if op.blocks else ():
                self._add(value, info.position[op], [op, *loops])

    def _add(self, value: Value, born: int, loops: list[Op]) -> None:
        info, maker, users = self.info, value.producer, self.info.flow.users[value]
        if size_of(value) == 1 or value in info.rematerialised or value in self._fleeting:
            return
        if maker and maker.kind.elementwise and [user.kind for user in users] == [ops.reduce]:
            return  # Each element is consumed as soon as it is made.
        ends = (self._end_of_use(value, born, loops, user) for user in info.real_users(value))
        itemsize = value.dtype.itemsize
        if maker and maker.kind is ops.cast and len(users) == 1:
            itemsize = min(itemsize, maker["x"].dtype.itemsize)  # ptxas widens it late.
        self.lives[value] = born, max([born, *ends]), info.demand.size(value) * itemsize // 4

    def _end_of_use(self, value: Value, born: int, loops: list[Op], user: Op) -> int:
        info = self.info
        if inner := [loop for loop in info.flow.loops_around(user) if loop not in loops]:
            return info.end_of(inner[-1])
        # What a loop yields lasts to its end. A branch takes over what it yields from outside.
        is_yielded = value in (through_views(x)[0] for block in user.blocks for x in block.results)
        lasts = is_yielded and (user.kind is not ops.if_ or born > info.position[user])
        return info.end_of(user) if lasts else info.position[user]

    def words(
        self,
        staged: Collection[Op],
        take_all_of_a: Collection[Op],
        elsewhere: Collection[Value] = (),
    ) -> int:
        """The most for the whole block, if the `staged` loads stay in shared memory.

        Most uses make a rematerialised tile a few elements at a time; `take_all_of_a` do not.
        """
        changes: Counter[int] = Counter()
        # A B that is computed from a stage goes on to shared memory a part at a time.
        passing = {
            root
            for root in (through_views(op["b"])[0] for op in take_all_of_a)
            if any(x.producer in staged for x in self.info.feeding(root)[1:])
            and len(self.info.real_users(root)) == 1
        }
        for value, (born, last, whole) in self.lives.items():
            if value.producer not in staged and value not in elsewhere:
                words = whole // 2 if value in passing else whole
                changes[born] += words
                changes[last] -= words  # A result may take the place of an operand.
        for op in take_all_of_a:
            if op["a"] in self.info.rematerialised:
                changes[self.info.position[op]] += bytes_of(op["a"]) // 4
                changes[self.info.position[op] + 1] -= bytes_of(op["a"]) // 4
        return peak(changes)
