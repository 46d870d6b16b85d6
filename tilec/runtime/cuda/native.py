"""The native part of a launch. These functions never run as Python: `runtime.jit` compiles them.

They decide nothing. `repeat` follows a table of steps through the arguments, writes the parameters
where the table says, and gathers into a *key* all that the choice of a launcher depends on. If the
checked path has stored a launcher under that key, it is started. A failed `assert` only means that
the checked path must decide, and say what is wrong.

A *block* is the grid, a word for each axis, and then the parameters at their offsets. A *list* here
is an array of words, the first of which counts the others.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilec.codegen.program import MAP_BYTES
from tilec.runtime import devices
from tilec.runtime.jit import WORD, Block, Word, int32, stack

python: Any = ctypes.pythonapi
cuda: Any = None  # The driver's library, when this is compiled.

MEMBERS, CONSTANT, INTEGER, FLOAT, TENSOR, INTERFACE = KINDS = range(6)  # Of steps.
GRID_BYTES = 3 * WORD
MAX_PARAMS = 4096  # A launch passes no more bytes than this.
BLOCK_WORDS, LIST_WORDS = 1024, 2048
MAX_STEPS = LIST_WORDS // 8  # No step adds as many words to a list.
DL_TENSOR_WORDS, CONFIG_WORDS = 6, 7  # The sizes of DLPack's DLTensor and of CUlaunchConfig.
DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
SCRAMBLE = 0x2545F4914F6CDD1D  # Any large odd number would do.
RECENT_BITS = 13
RECENT = [bytes(WORD)] * 2**RECENT_BITS  # What `recall` has found lately, by the hash of its key.
# Where CPython keeps an object's type and length, a tuple's items and the contents of bytes.
TYPE, LENGTH = object.__basicsize__ // WORD - 1, object.__basicsize__ // WORD
ITEMS, CONTENTS = tuple.__basicsize__ // WORD, bytes.__basicsize__ - 1


class Step(NamedTuple):
    """How to read one value. The steps of a tuple's members follow the tuple's own."""

    kind: int
    type: type
    convert: Callable[[Any], Any] | None = None  # The step then reads its result instead.
    length: int = 0  # Of a tuple, or of `offsets`.
    offsets: Sequence[int] = ()  # In the block, of the parameters that come from the value.
    least: int = 0  # Of an integer.
    most: int = 0
    bits: int = 0  # A float's bits without its sign, or the bits of an address that are facts.
    is_exact: bool = False  # Whether the code holds only for these very extents and strides.
    is_written: bool = False
    describe: int = 0  # The C function that fills in a tensor's DLTensor.
    is_negated: Callable[[Any], bool] | None = None
    export: Callable[[Any, int], Any] | None = None  # Gives an array an interface, for a stream.
    latest: int = 0  # A constant's latest token, which `read` keeps here to save a look-up.


class Form(NamedTuple):
    """The launches of one kernel whose values have the same types."""

    steps: Sequence[Step]
    number: int  # It begins each key, and is never used again.
    constants: dict[Any, Any]
    find_table: Callable[[bytes, None], bytes | None]
    find_geometry: Callable[[bytes, Any], bytes]
    revision: Callable[[], int] | None  # If the kernel reads anything that may change.
    limit_count: int
    grid_limits: Sequence[int]  # As a launcher's.
    mark_written: Callable[[list[Any]], None] | None  # If it writes a tensor.
    has_several_gpus: bool


class Geometry(NamedTuple):
    """What follows from an array's dtype, shape and strides. Its extents and strides come next."""

    facts: int  # Equal for arrays of which the compiler is told the same.
    serial: int  # Equal for no two.
    span: int
    rank: int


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


class Interface(NamedTuple):
    """The entries of a CUDA array interface. Each is 0 if it is missing or None."""

    data: Word
    shape: Word
    strides: Word
    typestr: Word
    stream: Word
    mask: Word
    version: Word
    descr: Word  # Any other entry lands here too.


class Array(NamedTuple):
    step: Word
    value: Word
    address: Word
    geometry: Word


class Call(NamedTuple):
    """The state of `repeat`."""

    form: Word
    next_step: Word
    learn: Word  # If set, it is given the key and the block, and nothing is launched.
    handle: Word  # The stream's, as an object.
    block: Word
    key: Word
    arrays: Word
    arrays_end: Word
    owned: Word  # A list of the references that must be given up at the end.


ARRAY_WORDS, CALL_WORDS, GEOMETRY_WORDS = (len(x._fields) for x in (Array, Call, Geometry))
ENTRIES, NAMES = len(Interface._fields), Block(Interface._fields)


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


def token(call: Word, value: Word) -> Word:
    """One word for all values that are equal: the address of the first, which the form keeps."""
    if call.learn:
        assert python.PyDict_SetDefault(call.form.constants, value, value)
    first = python.PyDict_GetItemWithError(call.form.constants, value)
    assert first
    return first


def put(call: Word, offset: Word, word: Word) -> None:
    """Offsets only rise, so the bytes past a narrow parameter are padding or are written later."""
    (call.block + offset)[0] = word


def read(call: Word, given: Word) -> Word:
    """Take the next step. Returns the converted value."""
    step = call.next_step[0]
    call.next_step += WORD
    assert given[TYPE] == step.type
    value = given
    if step.convert:
        value = ask(call.owned, step.convert, given)

    if step.kind == MEMBERS:
        assert value[LENGTH] == step.length
        for i in range(step.length):
            read(call, value[ITEMS + i])
    elif step.kind == CONSTANT:
        first = step.latest
        if value is not first:
            first = token(call, value)
            step.latest = first
        append(call.key, first)
    elif step.kind == INTEGER:
        number = integer(value)
        assert step.least <= number and number <= step.most
        put(call, step.offsets[0], number)
    elif step.kind == FLOAT:  # `convert` has packed it, and refused one that is too large.
        packed = (value + CONTENTS)[0]
        assert packed & step.bits or not is_true(given)
        put(call, step.offsets[0], packed)
    else:
        read_array(call, step, value)
    return value


def read_array(call: Word, step: Word, value: Word) -> None:
    description = stack(LIST_WORDS)
    description[0] = 0
    append(description, step.kind)
    append(description, step.type)  # A subclass may tell Python another shape than it has.
    if step.kind == TENSOR:
        address = read_tensor(call, step, value, description)
    else:
        if step.export:
            value = apply(call.owned, step.export, value, call.handle)
        address = read_interface(call, value, description)
    geometry = recall(call.owned, description, call.form.find_geometry, value)
    assert step.length == 1 + 2 * geometry.rank and address >= 0
    if not geometry.span:
        address = 0
    assert address or not geometry.span

    append(call.key, address & step.bits)
    append(call.key, geometry.facts)
    if step.is_exact:
        append(call.key, geometry.serial)
    put(call, step.offsets[0], address)
    for i in range(2 * geometry.rank):
        put(call, step.offsets[1 + i], geometry[GEOMETRY_WORDS + i])
    array = call.arrays_end
    call.arrays_end += WORD * ARRAY_WORDS
    array.step = step
    array.value = value
    array.address = address
    array.geometry = geometry


def read_tensor(call: Word, step: Word, value: Word, description: Word) -> Word:
    """Returns the address. A DLTensor holds that, the device, the rank with the dtype, where the
    extents and the strides are, and an offset.
    """
    assert not is_true(ask(call.owned, step.is_negated, value))
    tensor = stack(DL_TENSOR_WORDS)
    assert not int32(step.describe(value, tensor))
    append(call.key, tensor[1])
    append(description, tensor[2])
    for axis in range(int32(tensor[2])):
        append(description, tensor[3][axis])
        append(description, tensor[4][axis])
    return tensor[0] + tensor[5]


def signature(steps: Word, args: Word, count: Word) -> Word:
    """`signature(tensor)` is bytes that are equal for tensors that differ only in an address, and
    not in its alignment. It is None for None, and False for a tensor that cannot be read.
    """
    if args[0] is None:
        python.Py_IncRef(None)
        return None
    call = stack(CALL_WORDS)
    call.key = stack(LIST_WORDS)
    call.owned = stack(LIST_WORDS)
    call.key[0] = 0
    call.owned[0] = 0
    step = steps + CONTENTS
    try:
        address = read_tensor(call, step, args[0], call.key)
        if address:
            append(call.key, address & step.bits)
        size = WORD * (call.key[0] + 1)
        return leave(call.owned, python.PyBytes_FromStringAndSize(call.key, size))
    except AssertionError:
        python.PyErr_Clear()
    return leave(call.owned, python.PyBool_FromLong(0))


def place_of(name: Word) -> Word:
    """Equal names are nearly always one object, which saves looking each entry up."""
    for place in range(ENTRIES):
        if name is NAMES[place]:
            return place
    for place in range(ENTRIES):
        if not int32(python.PyUnicode_Compare(name, NAMES[place])):
            return place
    return ENTRIES - 1


def read_entries(dictionary: Word, interface: Word) -> None:
    for place in range(ENTRIES):
        interface[place] = 0
    position = stack(1)
    name = stack(1)
    entry = stack(1)
    position[0] = 0
    for _ in range(python.PyDict_Size(dictionary)):
        assert int32(python.PyDict_Next(dictionary, position, name, entry)) and name[0][TYPE] is str
        if entry[0] is not None:
            interface[place_of(name[0])] = entry[0]


def append_integers(words: Word, integers: Word) -> None:
    append(words, length_of(integers))
    for i in range(integers[LENGTH]):
        append(words, integer(integers[ITEMS + i]))


def read_interface(call: Word, value: Word, description: Word) -> Word:
    """Returns the address."""
    interface = stack(ENTRIES)
    read_entries(
        own(call.owned, python.PyObject_GetAttr(value, "__cuda_array_interface__")), interface
    )
    assert length_of(interface.data) == 2 and not interface.mask
    address = integer(interface.data[ITEMS])
    append(call.key, is_true(interface.data[ITEMS + 1]))
    if interface.stream:
        append(call.key, token(call, interface.stream))
    else:
        append(call.key, 0)
    if call.form.has_several_gpus:
        ordinal = stack(1)
        ordinal[0] = -1
        cuda.cuPointerGetAttribute(ordinal, DEVICE_ORDINAL, address)
        append(call.key, ordinal[0])

    assert interface.typestr and interface.typestr[TYPE] is str
    append(description, python.PyObject_Hash(interface.typestr))  # It has 64 bits.
    append_integers(description, interface.shape)
    if interface.strides:
        append_integers(description, interface.strides)
    return address


def note_overlaps(call: Word) -> None:
    """The checked path judges arrays that may overlap, so the key gets all that it goes by."""
    a: Word
    b: Word
    for a in range(call.arrays, call.arrays_end, WORD * ARRAY_WORDS):
        for b in range(call.arrays, a, WORD * ARRAY_WORDS):
            gap = a.address - b.address
            is_near = 0
            if gap < b.geometry.span and 0 - gap < a.geometry.span:
                is_near = a.step.is_written + b.step.is_written
            if is_near or not gap:
                append(call.key, a - call.arrays)
                append(call.key, b - call.arrays)
                append(call.key, gap)
            if is_near and gap:
                append(call.key, a.geometry.serial)
                append(call.key, b.geometry.serial)


def read_launch(call: Word, args: Word) -> None:
    """Fill in the block and the key, from the stream, grid, arguments and early start."""
    call.next_step = call.form.steps
    call.arrays_end = call.arrays
    call.key[0] = 0
    append(call.key, call.form.number)
    for axis in range(3):
        call.block[axis] = 1
    call.handle = read(call, args[0])
    for i in range(1, 4):
        read(call, args[i])
    blocks = call.block[0] * call.block[1] * call.block[2]
    for i in range(call.form.limit_count):
        append(call.key, (call.form.grid_limits[i] - blocks) >> 63)  # Its sign.
    entered = stack(1)
    assert not int32(python.PyContextVar_Get(devices.entered, 0, entered))
    append(call.key, own(call.owned, entered[0])[LENGTH])
    if entered[0][LENGTH]:
        append(call.key, token(call, entered[0]))
    if call.form.revision:
        append(call.key, integer(own(call.owned, python.PyObject_CallNoArgs(call.form.revision))))
    note_overlaps(call)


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


def leave(owned: Word, result: Word) -> Word:
    release(owned)
    return result


def start_again(call: Word, table: Word) -> None:
    if call.form.mark_written:
        own(call.owned, python.PyObject_CallOneArg(call.form.mark_written, arrays_of(call, 1)))
    if table.start_in_python:
        block = to_bytes(call.owned, call.block, table.block_bytes)
        apply(call.owned, table.start_in_python, block, arrays_of(call, 0))
    else:
        queue(call.owned, table, call.block, table.its_stream)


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
