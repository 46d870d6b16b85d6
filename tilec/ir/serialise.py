"""Kernels as bytes, to be stored and launched without their Python source.

A file is JSON in an `Envelope`. It holds only data. Values are numbered in order of definition,
and result types are not stored: loading builds each op through its type rule, and then verifies the
whole. Version 2 has more ops and attributes than version 1, and extents that are no powers of two.
An attribute that a file lacks takes its default.
"""

import dataclasses
import json
import struct
from typing import Any

from tilec.ir import dtypes, ops
from tilec.ir.core import Block, Builder, Kernel, Op, Param, Value
from tilec.ir.envelope import Envelope
from tilec.ir.errors import Loc, TileError, TileValueError
from tilec.ir.types import ArrayFacts, ArrayType, ListType, TileType
from tilec.ir.verify import verify

__all__ = ["dumps", "loads"]

ENVELOPE = Envelope(b"tilec-ir", version=2, noun="tile IR file")
# Above what the front end makes. The first bounds the memory that reading the JSON takes.
MAX_ITEMS = 1 << 23
MAX_NESTING = 200
MAX_CALL_DEPTH = 4096

_RECORDS = {cls.__name__: cls for cls in (TileType, ArrayType, ListType, ArrayFacts, Param)}
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_KINDS = {kind.name: kind for kind in ops.ALL}


def dumps(kernel: Kernel) -> bytes:
    writer = _Writer()
    body = writer.block(kernel.body)
    document = [kernel.name, _encode(tuple(kernel.params)), list(writer.rows), body]
    return ENVELOPE.seal(json.dumps(document, separators=(",", ":")).encode())


def loads(data: bytes) -> Kernel:
    """Read what `dumps` wrote. Anything else raises `TileValueError`."""
    text = ENVELOPE.open(data)
    try:
        name, params, rows, body = read_json(text)
        kernel = Kernel(_text(name), list(_decode(params)), _Reader(rows).block(body, 0))
        verify(kernel)
    except TileError as error:
        raise ENVELOPE.damaged(error.message) from None
    except Exception as error:  # Malformed data can trip a type rule in any way.
        raise ENVELOPE.damaged("it does not hold a kernel") from error
    return kernel


def read_json(text: bytes) -> Any:
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_ITEMS:
        raise TileValueError(f"it has more than {MAX_ITEMS} items")
    return json.loads(text)


def _text(data: Any) -> str:
    if not isinstance(data, str):
        raise TileValueError("a name is not text")
    return data


def _encode(value: Any) -> Any:
    """A tuple is a JSON list, and whatever JSON lacks is an object with one key."""
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float):
        return {"float": struct.pack(">d", value).hex()}
    if isinstance(value, dtypes.DType):
        return {"dtype": value.name}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: _encode(tuple(vars(value).values()))}
    return value


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decode, data))
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "float":
        return struct.unpack(">d", bytes.fromhex(content))[0]
    return _DTYPES[content] if tag == "dtype" else _RECORDS[tag](*_decode(content))


class _Writer:
    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}
        self.rows: dict[tuple[Any, ...], int] = {}  # Locations, each after its call site.

    def define(self, values: list[Value]) -> None:
        for x in values:
            self.numbers[x] = len(self.numbers)

    def refer(self, values: list[Value]) -> list[int]:
        """How far back each value was defined: small numbers that repeat, and so deflate well."""
        return [len(self.numbers) - self.numbers[x] for x in values]

    def block(self, block: Block) -> list[Any]:
        self.define(block.args)
        types = [_encode(x.type) for x in block.args]
        return [types, [self.op(op) for op in block.ops], self.refer(block.results)]

    def op(self, op: Op) -> list[Any]:
        attrs = {name: _encode(value) for name, value in sorted(op.attrs.items())}
        entry = [op.kind.name, self.refer(op.operands), attrs, self.location(op.loc)]
        entry += [self.block(block) for block in op.blocks]
        self.define(op.results)
        return entry

    def location(self, innermost: Loc | None) -> int | None:
        number = None
        for loc in innermost.chain() if innermost else ():
            row = (loc.filename, loc.line, loc.col, loc.end_col, loc.function, number)
            number = self.rows.setdefault(row, len(self.rows))
        return number


class _Reader:
    def __init__(self, rows: list[Any]) -> None:
        self.values: list[Value] = []
        self.locations: dict[int | None, Loc | None] = {None: None}
        depths: dict[int | None, int] = {None: 0}
        for i, (filename, line, col, end, function, caller) in enumerate(rows):
            depths[i], span = depths[caller] + 1, (line, col, end)
            if depths[i] > MAX_CALL_DEPTH or not all(
                type(n) is int and 0 <= n < 2**31 for n in span
            ):
                raise TileValueError("a source location is out of range")
            self.locations[i] = Loc(_text(filename), *span, _text(function), self.locations[caller])

    def refer(self, distances: list[int]) -> list[Value]:
        return [self.values[-distance] for distance in distances]

    def block(self, data: list[Any], depth: int) -> Block:
        if depth > MAX_NESTING:
            raise TileValueError(f"its blocks are nested more than {MAX_NESTING} deep")
        types, entries, results = data
        block = Block([Value(_decode(found)) for found in types])
        self.values += block.args
        with Builder(block) as builder:
            for name, distances, attrs, location, *inner in entries:
                operands = self.refer(distances)
                blocks = [self.block(x, depth + 1) for x in inner]
                builder.loc = self.locations[location]
                decoded = {key: _decode(value) for key, value in attrs.items()}
                self.values += _KINDS[name].emit(*operands, blocks=blocks, **decoded).results
        block.results = self.refer(results)
        return block
