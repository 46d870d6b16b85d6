"""Fills in a block's tensor maps and its grid, and calls the driver."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilec.codegen.program import MAP_BYTES
from tilec.runtime.cuda.native.words import (
    BLOCK_WORDS,
    CONTENTS,
    LIST_WORDS,
    at_most,
    copy,
    integer,
    leave,
    own,
    python,
    recall,
)
from tilec.runtime.jit import WORD, Word, int32, stack

cuda: Any = None  # The driver's library, when this is compiled.
MAX_PARAMS = 4096  # A launch passes no more bytes than this.
CONFIG_WORDS = 7  # The size of a CUlaunchConfig.


class Map(NamedTuple):
    """A tensor map, and the part of the block that its array's parameters take."""

    map_number: int  # As a form's.
    map_offset: int
    array_offset: int
    array_words: int
    encode: Callable[[bytes, None], bytes]


class Table(NamedTuple):
    """What `queue` needs to know of a launcher."""

    context: int
    function: int
    config: int
    its_stream: int
    block_bytes: int
    param_count: int
    param_offsets: Sequence[int]
    split: int  # These three are for `parameters.launched_grid`'s rule.
    resident: int
    grid_offset: int  # In the block, of the parameters that tell a persistent kernel the grid.
    map_count: int
    maps: Sequence[Map]
    fail: Callable[[int], None]
    start_in_python: Callable[[bytes, list[Any]], None] | None  # If it takes more than a launch.


def start(launcher: Word, args: Word, count: Word) -> Word:
    """`start(block, moves, stream, addresses)` queues a kernel with some addresses replaced.

    Each move is three words: an offset in the block, a place in `addresses`, and bytes to add.
    """
    table = launcher + CONTENTS
    block = stack(BLOCK_WORDS)
    owned = stack(LIST_WORDS)
    owned[0] = 0
    try:
        assert count == 4
        copy(block, python.PyBytes_AsString(args[0]), (table.block_bytes + WORD - 1) >> 3)
        moves = python.PyBytes_AsString(args[1])
        move: Word
        for move in range(moves, moves + python.PyBytes_Size(args[1]), 3 * WORD):
            (block + move[0])[0] = integer(python.PyTuple_GetItem(args[3], move[1])) + move[2]
        queue(owned, table, block, integer(args[2]))
    except AssertionError:
        return leave(owned, 0)
    python.Py_IncRef(None)
    return leave(owned, None)


def queue(owned: Word, table: Word, block: Word, stream: Word) -> None:
    current = stack(1)
    check(owned, table, cuda.cuCtxGetCurrent(current))
    if current[0] == table.context:
        queue_in_context(owned, table, block, stream)
    else:
        check(owned, table, cuda.cuCtxPushCurrent_v2(table.context))
        try:
            queue_in_context(owned, table, block, stream)
        except AssertionError:
            cuda.cuCtxPopCurrent_v2(current)
            raise
        cuda.cuCtxPopCurrent_v2(current)


def queue_in_context(owned: Word, table: Word, block: Word, stream: Word) -> None:
    key = stack(LIST_WORDS)
    for i in range(table.map_count):
        map = table.maps[i]
        key[0] = 1 + map.array_words
        key[1] = map.map_number
        copy(key + 2 * WORD, block + map.array_offset, map.array_words)
        copy(block + map.map_offset, recall(owned, key, map.encode, None), MAP_BYTES // WORD)
    # The driver takes a pointer to each parameter, as `ptxas` places them differently by target.
    pointers = stack(MAX_PARAMS)
    for i in range(table.param_count):
        pointers[i] = block + table.param_offsets[i]

    # A CUlaunchConfig begins with the grid in 32-bit fields, and its fifth word is the stream.
    config = stack(CONFIG_WORDS)
    copy(config, table.config, CONFIG_WORDS)
    x = block[0]
    y = block[1]
    z = block[2]
    if table.grid_offset:
        (block + table.grid_offset)[0] = x + y * 2**32
        (block + table.grid_offset)[1] = z
        x = at_most(x * y * z, table.resident)
        y = 1
        z = 1
    config[0] = at_most(x * table.split, 2**32 - 1) + y * 2**32  # The driver refuses too many.
    config[1] += z
    config[4] = stream
    thread = python.PyEval_SaveThread()  # The call waits while the stream's queue is full.
    status = cuda.cuLaunchKernelEx(config, table.function, pointers, 0)
    python.PyEval_RestoreThread(thread)
    check(owned, table, status)


def check(owned: Word, table: Word, status: Word) -> None:
    if int32(status):
        code = own(owned, python.PyLong_FromLong(int32(status)))
        own(owned, python.PyObject_CallOneArg(table.fail, code))
