"""Runs a bound sequence of launches again, on torch's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilec.runtime.cuda.native.words import (
    CONTENTS,
    LIST_WORDS,
    apply,
    ask,
    integer,
    leave,
    own,
    python,
    release,
)
from tilec.runtime.jit import Word, int32, stack


class Rerun(NamedTuple):
    """A bound sequence of launches on torch's tensors. Its first three fields are lists."""

    tensors: Sequence[Any]  # Of each that is given: its place, itemsize and span in bytes.
    allocators: Sequence[Any]
    starts: Sequence[Any]
    outputs: int  # How many of the allocations are returned.
    on_stream: int
    data_ptr: Callable[[Any], int]  # These four are torch's methods.
    storage_offset: Callable[[Any], int]
    untyped_storage: Callable[[Any], Any]
    nbytes: Callable[[Any], int]


def rerun(table: Word, args: Word, count: Word) -> Word:
    """`rerun(given)` allocates, launches and returns the outputs; None if a storage has shrunk."""
    run = table + CONTENTS
    owned = stack(LIST_WORDS)
    each = stack(LIST_WORDS)  # Released for each tensor, as there may be any number of them.
    owned[0] = 0
    each[0] = 0
    try:
        addresses = own(owned, python.PyList_New(0))
        new = own(owned, python.PyList_New(0))
        for i in range(run.tensors[0]):
            about = run.tensors[1 + i]
            x = own(each, python.PySequence_GetItem(args[0], about[0]))
            end = integer(ask(each, run.storage_offset, x)) * about[1] + about[2]
            if about[2] and end > integer(ask(each, run.nbytes, ask(each, run.untyped_storage, x))):
                release(each)
                python.Py_IncRef(None)
                return leave(owned, None)
            assert not int32(python.PyList_Append(addresses, ask(each, run.data_ptr, x)))
            release(each)
        for i in range(run.allocators[0]):
            x = own(each, python.PyObject_CallNoArgs(run.allocators[1 + i]))
            assert not int32(python.PyList_Append(new, x))
            assert not int32(python.PyList_Append(addresses, ask(each, run.data_ptr, x)))
            release(each)
        places = own(owned, python.PyList_AsTuple(addresses))
        stream = own(owned, python.PyLong_FromSize_t(run.on_stream))
        for i in range(run.starts[0]):
            apply(each, run.starts[1 + i], stream, places)
            release(each)
        return leave(owned, python.PyList_GetSlice(new, 0, run.outputs))
    except AssertionError:
        release(each)
    return leave(owned, 0)
