"""The options that built-ins take."""

from enum import Enum


class PaddingMode(Enum):
    """What a load gives for the elements outside its array.

    All but the first two need a float dtype that has the value.

    Attributes:
        UNDETERMINED: The default. In tilec it is zero too, though cuTile promises nothing.
        ZERO: Zero, which adds nothing to a sum or a matrix product. float8_e8m0fnu has no zero, and
            gets 2⁻¹²⁷.
        NEG_ZERO: -0.0.
        NAN: NaN, which `min` and `max` skip.
        POS_INF: Infinity, which never wins a `min`.
        NEG_INF: Minus infinity, which never wins a `max`, and has no weight in a softmax.

    Example in a kernel:
        ```python
        # Given a = np.array([-3, -2], np.float32)
        print(ct.max(ct.load(a, 0, 4)))  # 0
        print(ct.max(ct.load(a, 0, 4, padding_mode=ct.PaddingMode.NEG_INF)))  # -2
        ```
    """

    UNDETERMINED = "undetermined"
    ZERO = "zero"
    NEG_ZERO = "neg_zero"
    NAN = "nan"
    POS_INF = "pos_inf"
    NEG_INF = "neg_inf"


class RoundingMode(Enum):
    """How a float result is rounded. Each built-in lists the modes that it takes.

    Attributes:
        RN: To the nearest, with ties to even.
        RZ: Toward zero.
        RM: Toward minus infinity.
        RP: Toward plus infinity.
        RA: To the nearest, with ties away from zero.
        FULL: For float32: within a few units of the last place, over the whole range.
        APPROX: For float32: the GPU's quickest approximation.
        RZI: To an integer, toward zero. `astype` always does that, and no built-in takes this mode.

    Example in a kernel:
        ```python
        x = ct.astile((1,), dtype=ct.float32)
        print(x + 1e-9 > 1, ct.add(x, 1e-9, rounding_mode=ct.RoundingMode.RP) > 1)  # [0] [1]
        ```
    """

    RN = "nearest_even"
    RZ = "zero"
    RM = "negative_inf"
    RP = "positive_inf"
    RA = "nearest_away"
    FULL = "full"
    APPROX = "approx"
    RZI = "nearest_int_to_zero"


Mode = RoundingMode | None  # None asks for the operation's default.


class MemoryOrder(Enum):
    """How an access is ordered against those of other blocks, as in C++.

    Within a block, the accesses to one array are always in program order.

    Attributes:
        WEAK: Not at all. It is the default of loads and stores, and takes no scope.
        RELAXED: Each element's access is atomic, and orders no other.
        ACQUIRE: The block's later accesses, to any array, come after this one.
        RELEASE: The block's earlier accesses, to any array, come before this one.
        ACQ_REL: Both. It is the default of atomics.

    Example:
        ```python
        @ct.kernel
        def hand_over(data, ready):
            if ct.bid(0) == 0:
                ct.store(data, 0, 42)
                ct.atomic_xchg(ready, 0, 1, memory_order=ct.MemoryOrder.RELEASE)
            else:
                while ct.atomic_add(ready, 0, 0, memory_order=ct.MemoryOrder.ACQUIRE) == 0:
                    pass
                ct.store(data, 1, ct.load(data, 0, ()))

        data, ready = np.zeros((2, 2), np.int32)
        ct.launch(None, (2,), hand_over, (data, ready))
        assert data[1] == 42
        ```
    """

    WEAK = "weak"
    RELAXED = "relaxed"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"


class MemoryScope(Enum):
    """Who may rely on an access's `MemoryOrder`. A narrower scope is cheaper.

    Attributes:
        NONE: Nobody. It goes with `MemoryOrder.WEAK` alone.
        BLOCK: This block.
        CLUSTER: The blocks of this cluster.
        DEVICE: Every block on this GPU. It is the default of atomics.
        SYS: Other GPUs and the host too.

    Example in a kernel:
        ```python
        # Given flag = np.ones(1, np.int32)
        order, scope = ct.MemoryOrder.ACQUIRE, ct.MemoryScope.DEVICE
        print(ct.load(flag, 0, (), memory_order=order, memory_scope=scope))  # 1
        ```
    """

    NONE = "none"
    BLOCK = "block"
    CLUSTER = "cluster"
    DEVICE = "device"
    SYS = "sys"
