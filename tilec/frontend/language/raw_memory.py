"""An array's memory by element offset, with no test of bounds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilec.frontend.language import access
from tilec.frontend.language.enums import MemoryOrder, MemoryScope
from tilec.frontend.language.tile import Compound, Operand, Tile
from tilec.ir import ops
from tilec.ir.dtypes import DType

if TYPE_CHECKING:
    from tilec.frontend.language.arrays import Array


def _atomic_offset(combine: str) -> Callable[..., Tile]:
    def method(
        self: RawArrayMemory,
        offset: Operand,
        update: Operand,
        /,
        *,
        mask: Tile | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        return self._atomic(combine, offset, mask, [update], memory_order, memory_scope)

    method.__name__ = method.__qualname__ = f"atomic_{combine}_offset"
    method.__doc__ = f"`tilec.atomic_{combine}` at `offset`, where `mask` is true."
    return method


@dataclass(frozen=True, eq=False)
class RawArrayMemory(Compound):
    """An array's memory by element offset, which `Array.get_raw_memory` gives.

    Nothing tests bounds on a GPU, so only a mask protects. The simulator and the interpreter report
    an offset outside the array.

    Besides the methods below, it has `atomic_add_offset(offset, update)`, and the same for `min`,
    `max`, `and`, `or`, `xor` and `xchg`. They take the options of `atomic_cas_offset`.

    Example in a kernel:
        ```python
        # Given a = np.zeros((2, 2), np.int32)
        diagonal = ct.arange(2, dtype=ct.int32) * (a.strides[0] + a.strides[1])
        a.get_raw_memory().atomic_add_offset(diagonal, 1)
        print(ct.load(a, (0, 0), (2, 2)))  # [[1, 0], [0, 1]]
        ```
    """

    varying = ("flat",)

    flat: Array

    @property
    def dtype(self) -> DType:
        """The type of the array's elements."""
        return self.flat.dtype

    def load_offset(
        self,
        offset: Operand,
        /,
        *,
        mask: Tile | None = None,
        padding_value: Operand = 0,
        latency: int | None = None,
        eviction_policy: str | None = None,
    ) -> Tile:
        """Read the elements at some offsets.

        Args:
            offset: An integer tile or scalar, which counts elements from the array's first.
            mask: Bools that broadcast to `offset`. Where it is false, nothing is read.
            padding_value: The result where `mask` is false.
            latency: A hint, as for `load`.
            eviction_policy: A hint, as for `load`.

        Returns:
            A tile in the shape of `offset`.

        Example in a kernel:
            ```python
            # Given a = np.arange(3, dtype=np.int32)
            i = ct.arange(4, dtype=ct.int32)
            print(a.get_raw_memory().load_offset(i, mask=i < 3, padding_value=9))  # [0, 1, 2, 9]
            ```
        """
        values = {"padding_value": padding_value}
        attrs = access.options(False, latency, eviction_policy=eviction_policy)
        return Tile(access.indexed(ops.gather, self.flat.ir, (offset,), mask, values, **attrs)[0])

    def store_offset(
        self,
        offset: Operand,
        value: Operand,
        /,
        *,
        mask: Tile | None = None,
        latency: int | None = None,
        eviction_policy: str | None = None,
    ) -> None:
        """Write the elements at some offsets. Of repeated ones, any may win.

        Args:
            offset: An integer tile or scalar, which counts elements from the array's first.
            value: A tile or a number that broadcasts to `offset`, and converts as in `store`.
            mask: Bools that broadcast to `offset`. Where it is false, nothing is written.
            latency: A hint, as for `load`.
            eviction_policy: A hint, as for `load`.

        Example in a kernel:
            ```python
            # Given a = np.zeros(3, np.int32)
            a.get_raw_memory().store_offset(1, 7)
            print(ct.load(a, 0, 3))  # [0, 7, 0]
            ```
        """
        attrs = access.options(False, latency, eviction_policy=eviction_policy)
        access.indexed(ops.scatter, self.flat.ir, (offset,), mask, {"value": value}, **attrs)

    def atomic_cas_offset(
        self,
        offset: Operand,
        expected: Operand,
        desired: Operand,
        /,
        *,
        mask: Tile | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`tilec.atomic_cas` on the elements at some offsets.

        Args:
            offset: An integer tile or scalar, which counts elements from the array's first.
            expected: The bits that an element must have to be replaced.
            desired: What replaces it.
            mask: Bools that broadcast to `offset`. Where it is false, nothing is updated.
            memory_order: Any but `WEAK`.
            memory_scope: Any but `NONE`.

        Returns:
            The values before the update, in the shape of `offset`.

        Example in a kernel:
            ```python
            # Given a = np.zeros(1, np.int32)
            print(a.get_raw_memory().atomic_cas_offset(0, 0, 7), ct.load(a, 0, ()))  # 0 7
            ```
        """
        return self._atomic("cas", offset, mask, [expected, desired], memory_order, memory_scope)

    atomic_add_offset = _atomic_offset("add")
    atomic_min_offset = _atomic_offset("min")
    atomic_max_offset = _atomic_offset("max")
    atomic_and_offset = _atomic_offset("and")
    atomic_or_offset = _atomic_offset("or")
    atomic_xor_offset = _atomic_offset("xor")
    atomic_xchg_offset = _atomic_offset("xchg")

    def _atomic(
        self, combine: str, offset: Any, mask: Any, values: list[Any], order: Any, scope: Any
    ) -> Tile:
        attrs = access.options(False) | access.ordering("an atomic", order, scope)
        return access.atomic(combine, self.flat.ir, (offset,), mask, values, **attrs)
