"""Reads the arguments of a launch by a table of steps, into its block and its key."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilec.runtime import devices
from tilec.runtime.cuda.native.words import (
    CONTENTS,
    ITEMS,
    LENGTH,
    LIST_WORDS,
    TYPE,
    append,
    apply,
    ask,
    integer,
    is_true,
    leave,
    length_of,
    own,
    python,
    recall,
)
from tilec.runtime.jit import WORD, Block, Word, int32, stack

cuda: Any = None  # The driver's library, when this is compiled.
MEMBERS, CONSTANT, INTEGER, FLOAT, TENSOR, INTERFACE = KINDS = range(6)  # Of steps.
MAX_STEPS = LIST_WORDS // 8  # No step adds as many words to a list.
DL_TENSOR_WORDS = 6  # The size of DLPack's DLTensor.
DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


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
    defaults: int = 0  # The address of a tuple, whose members are read after this tuple's own.
    first_default: int = 0


class Form(NamedTuple):
    """The launches of one kernel whose values have the same types."""

    steps: Sequence[Step]
    argument_count: int
    argument_types: Sequence[type]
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
        if step.defaults:
            for i in range(step.first_default, step.defaults[LENGTH]):
                read(call, step.defaults[ITEMS + i])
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


def check_types(form: Word, arguments: Word) -> None:
    """Most forms that do not fit, such as one with None for an array, cost no more than this."""
    if arguments[TYPE] is tuple:
        assert arguments[LENGTH] == form.argument_count
        for i in range(form.argument_count):
            assert arguments[ITEMS + i][TYPE] == form.argument_types[i]


def read_launch(call: Word, args: Word) -> None:
    """Fill in the block and the key, from the stream, grid, arguments and early start."""
    check_types(call.form, args[2])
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
