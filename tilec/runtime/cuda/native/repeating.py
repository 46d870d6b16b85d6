"""Starts the launcher that is stored under the key of a launch, if there is one."""

from tilec.runtime.cuda.native.arguments import (
    ARRAY_WORDS,
    CALL_WORDS,
    MAX_STEPS,
    TENSOR,
    read_launch,
)
from tilec.runtime.cuda.native.queueing import queue
from tilec.runtime.cuda.native.words import (
    BLOCK_WORDS,
    CONTENTS,
    ITEMS,
    LENGTH,
    LIST_WORDS,
    apply,
    leave,
    own,
    python,
    recall,
    release,
    to_bytes,
)
from tilec.runtime.jit import WORD, Word, int32, stack


def arrays_of(call: Word, only_written_tensors: Word) -> Word:
    found = own(call.owned, python.PyList_New(0))
    array: Word
    for array in range(call.arrays, call.arrays_end, WORD * ARRAY_WORDS):
        if not only_written_tensors or (array.step.is_written and array.step.kind == TENSOR):
            assert not int32(python.PyList_Append(found, array.value))
    return found


def repeat(forms: Word, args: Word, count: Word) -> Word:
    """`repeat(stream, grid, args, dependent_launch, learn=None)` says whether it has launched."""
    call = stack(CALL_WORDS)
    call.block = stack(BLOCK_WORDS)
    call.key = stack(LIST_WORDS)
    call.arrays = stack(MAX_STEPS * ARRAY_WORDS)
    call.owned = stack(LIST_WORDS)
    call.owned[0] = 0
    call.learn = 0
    if count > 4:
        call.learn = args[4]
    table = 0
    for i in range(forms[LENGTH]):
        call.form = forms[ITEMS + i] + CONTENTS
        try:
            read_launch(call, args)
            if call.learn:
                key = to_bytes(call.owned, call.key, WORD * (call.key[0] + 1))
                apply(
                    call.owned,
                    call.learn,
                    key,
                    to_bytes(call.owned, call.block, WORD * BLOCK_WORDS),
                )
            table = recall(call.owned, call.key, call.form.find_table, None)[0]
        except AssertionError:
            if python.PyErr_Occurred() and not int32(python.PyErr_ExceptionMatches(Exception)):
                return leave(call.owned, 0)  # Such as KeyboardInterrupt.
            python.PyErr_Clear()
        if table and not call.learn:
            try:
                start_again(call, table)
            except AssertionError:
                return leave(call.owned, 0)
            return leave(call.owned, python.PyBool_FromLong(1))
        release(call.owned)
    return python.PyBool_FromLong(0)


def start_again(call: Word, table: Word) -> None:
    if call.form.mark_written:
        own(call.owned, python.PyObject_CallOneArg(call.form.mark_written, arrays_of(call, 1)))
    if table.start_in_python:
        block = to_bytes(call.owned, call.block, table.block_bytes)
        apply(call.owned, table.start_in_python, block, arrays_of(call, 0))
    else:
        queue(call.owned, table, call.block, table.its_stream)
