"""Atomic updates of an array's elements, each of which gives the old value."""

from typing import Any

from tilec.frontend.language import access
from tilec.frontend.language.arrays import Array, checked_array
from tilec.frontend.language.enums import MemoryOrder, MemoryScope
from tilec.frontend.language.tile import Operand, Tile


def _atomic(
    combine: str, array: Any, indices: Any, values: list[Any], check_bounds: Any, *ordering: Any
) -> Tile:
    attrs = access.options(check_bounds) | access.ordering("an atomic", *ordering)
    return access.atomic(combine, checked_array(array).ir, indices, None, values, **attrs)


def atomic_add(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically add to each element at `indices`.

    Repeated indices all take effect, in any order, so a sum of floats may differ between runs. An
    index outside the array updates nothing, and its result means nothing. In float32, subnormal
    inputs and results become zero, as in CUDA.

    Args:
        array: Of integers of 32 or 64 bits, or of floats of 16 bits or more. Below sm_70, one of 16
            bits needs rows that are contiguous, of even length and aligned to 4 bytes.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A tile or a number that broadcasts to the indices, and converts as in `store`.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given counts = np.zeros(3, np.int32)
        ct.atomic_add(counts, ct.astile((2, 0, 2, 7), dtype=ct.int32), 1)
        print(ct.load(counts, 0, 3))  # [1, 0, 2]
        ```
    """
    return _atomic("add", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_min(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically lower each element at `indices` to `update`, if that is less.

    NaN is skipped. Repeated and outside indices are as for `atomic_add`.

    Args:
        array: Of integers or floats of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A tile or a number that broadcasts to the indices, and converts as in `store`.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given a = np.array([5, 1], np.int32)
        old = ct.atomic_min(a, ct.arange(2, dtype=ct.int32), 3)
        print(old, ct.load(a, 0, 2))  # [5, 1] [3, 1]
        ```
    """
    return _atomic("min", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_max(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically raise each element at `indices` to `update`, if that is greater.

    NaN is skipped. Repeated and outside indices are as for `atomic_add`.

    Args:
        array: Of integers or floats of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A tile or a number that broadcasts to the indices, and converts as in `store`.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given a = np.array([5, 1], np.float32)
        old = ct.atomic_max(a, ct.arange(2, dtype=ct.int32), 3)
        print(old, ct.load(a, 0, 2))  # [5, 1] [5, 3]
        ```
    """
    return _atomic("max", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_and(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically clear the bits that `update` lacks, in each element at `indices`.

    Repeated and outside indices are as for `atomic_add`.

    Args:
        array: Of integers of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A loose integer, or a tile of the array's dtype that broadcasts to the indices.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given a = np.array([0b110], np.int32)
        print(ct.atomic_and(a, 0, 0b011), ct.load(a, 0, ()))  # 6 2
        ```
    """
    return _atomic("and", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_or(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically set the bits that `update` has, in each element at `indices`.

    Repeated and outside indices are as for `atomic_add`.

    Args:
        array: Of integers of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A loose integer, or a tile of the array's dtype that broadcasts to the indices.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given a = np.array([0b110], np.int32)
        print(ct.atomic_or(a, 0, 0b011), ct.load(a, 0, ()))  # 6 7
        ```
    """
    return _atomic("or", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_xor(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically flip the bits that `update` has, in each element at `indices`.

    Repeated and outside indices are as for `atomic_add`.

    Args:
        array: Of integers of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A loose integer, or a tile of the array's dtype that broadcasts to the indices.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given a = np.array([0b110], np.int32)
        print(ct.atomic_xor(a, 0, 0b011), ct.load(a, 0, ()))  # 6 5
        ```
    """
    return _atomic("xor", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_xchg(
    array: Array,
    indices: Any,
    update: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically replace each element at `indices` with `update`.

    Of repeated indices any may come last. One outside the array updates nothing, and its result
    means nothing.

    Args:
        array: Of integers or floats of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        update: A tile or a number that broadcasts to the indices, and converts as in `store`.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update, in the shape of the indices.

    Example in a kernel:
        ```python
        # Given a = np.array([6], np.int32)
        print(ct.atomic_xchg(a, 0, 3), ct.load(a, 0, ()))  # 6 3
        ```
    """
    return _atomic("xchg", array, indices, [update], check_bounds, memory_order, memory_scope)


def atomic_cas(
    array: Array,
    indices: Any,
    expected: Operand,
    desired: Operand,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically write `desired` to each element at `indices` that equals `expected`.

    It compares bits, so a NaN can match, and -0.0 does not match 0.0. An index outside the array
    updates nothing, and gives `expected`.

    Args:
        array: Of integers or floats of 32 or 64 bits.
        indices: An integer tile or scalar for each axis, as for `gather`.
        expected: A tile or a number that broadcasts to the indices, and converts as in `store`.
        desired: Another.
        check_bounds: False promises that every index is inside the array.
        memory_order: Any but `WEAK`. `RELAXED` is the cheapest, and orders no other access.
        memory_scope: Any but `NONE`.

    Returns:
        The values before the update. Where one has the bits of `expected`, the write took place.

    Example in a kernel:
        ```python
        # Given lock = np.zeros(1, np.int32)
        # Given total = np.zeros(1, np.float32)
        while ct.atomic_cas(lock, 0, 0, 1) != 0:
            pass
        ct.store(total, 0, ct.load(total, 0, ()) + 1)
        ct.atomic_xchg(lock, 0, 0)
        print(ct.load(total, 0, ()))  # 1
        ```
    """
    values = [expected, desired]
    return _atomic("cas", array, indices, values, check_bounds, memory_order, memory_scope)
