"""Lists of words, references to Python objects, and a memo.

A *list* here is an array of words, the first of which counts the others.
"""

import ctypes
from typing import Any

from tilec.runtime.jit import WORD, Word, int32, stack

python: Any = ctypes.pythonapi
GRID_BYTES = 3 * WORD
BLOCK_WORDS, LIST_WORDS = 1024, 2048
SCRAMBLE = 0x2545F4914F6CDD1D  # Any large odd number would do.
RECENT_BITS = 13
RECENT = [bytes(WORD)] * 2**RECENT_BITS  # What `recall` has found lately, by the hash of its key.
# Where CPython keeps an object's type and length, a tuple's items and the contents of bytes.
TYPE, LENGTH = object.__basicsize__ // WORD - 1, object.__basicsize__ // WORD
ITEMS, CONTENTS = tuple.__basicsize__ // WORD, bytes.__basicsize__ - 1


def append(words: Word, word: Word) -> None:
    assert words[0] < LIST_WORDS - 1
    words[0] += 1
    words[words[0]] = word


def copy(target: Word, source: Word, count: Word) -> None:
    for i in range(count):
        target[i] = source[i]


def at_most(number: Word, limit: Word) -> Word:
    if number < limit:
        return number
    return limit


def own(owned: Word, new: Word) -> Word:
    """Take a new reference from the C API, which gives 0 for an exception."""
    assert new
    append(owned, new)
    return new


def release(owned: Word) -> None:
    for i in range(owned[0]):
        python.Py_DecRef(owned[1 + i])
    owned[0] = 0


def ask(owned: Word, function: Word, value: Word) -> Word:
    return own(owned, python.PyObject_CallOneArg(function, value))


def apply(owned: Word, function: Word, first: Word, second: Word) -> Word:
    args = stack(2)
    args[0] = first
    args[1] = second
    return own(owned, python.PyObject_Vectorcall(function, args, 2, 0))


def to_bytes(owned: Word, address: Word, size: Word) -> Word:
    return own(owned, python.PyBytes_FromStringAndSize(address, size))


def length_of(items: Word) -> Word:
    assert items and items[TYPE] is tuple
    return items[LENGTH]


def integer(value: Word) -> Word:
    assert value
    if value[TYPE] is int:
        number = python.PyLong_AsSsize_t(value)
    else:
        number = python.PyLong_AsLongLong(value)  # It is slower, but knows `__index__`.
    assert number != -1 or not python.PyErr_Occurred()
    return number


def is_true(value: Word) -> Word:
    assert value
    truth = int32(python.PyObject_IsTrue(value))
    assert truth >= 0
    return truth


def recall(owned: Word, key: Word, find: Word, argument: Word) -> Word:
    """A memo of `find(key, argument)`, which gives the key's bytes followed by those to recall."""
    digest = 0
    for i in range(key[0] + 1):
        digest = (digest ^ key[i]) * SCRAMBLE
    slot = (digest >> (64 - RECENT_BITS)) & (2**RECENT_BITS - 1)
    size = WORD * (key[0] + 1)
    entry = own(owned, python.PySequence_GetItem(RECENT, slot)) + CONTENTS
    for i in range(key[0] + 1):
        if entry[i] != key[i]:
            found = apply(owned, find, to_bytes(owned, key, size), argument)
            assert found is not None
            python.PySequence_SetItem(RECENT, slot, found)
            return found + CONTENTS + size
    return entry + size


def leave(owned: Word, result: Word) -> Word:
    release(owned)
    return result
