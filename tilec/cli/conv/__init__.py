"""Run and verify every convolution in a CSV data set or a log of MIOpenDriver commands.

With no FILE, it runs the layers of well-known models that come with tilec.
"""

import argparse
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import track

from tilec.cli.conv import command_log, data_set
from tilec.cli.conv.cases import DIRECTIONS, DTYPES, BadRow, Case
from tilec.cli.conv.report import Report, describe
from tilec.cli.conv.verifying import verify
from tilec.ops.convolution.settings import MAX_BYTES
from tilec.runtime import TileArgumentError, current_device

MODELS = Path(__file__).with_name("models.csv")
SUBSETS = {"small": 1 / 8, "half": 1 / 2, "full": 1}  # Of each rank's shapes, cheapest first.


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(known) if text.lower() == "all" else text.lower().split(",")
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"{text!r} is not out of {','.join(known)} or all")
        return names

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", type=Path, default=MODELS)
    for flag, known, default in (
        ("--dtype", DTYPES, "a command's own, or fp16"),
        ("--direction", DIRECTIONS, "all that the file asks for"),
    ):
        text = f"any of {','.join(known)}, or all (default: {default})"
        add(flag, type=_names(known), action="extend", metavar="LIST", help=text)
    add("--reference", choices=("cpu", "device"), default="cpu", help="(default: cpu, in NumPy)")
    add("--subset", choices=SUBSETS, default="full", help="the cheapest eighth or half, or all")
    add("--batch", type=positive, metavar="N", help="overrides every batch size")
    add("--max-bytes", type=positive, metavar="N", default=MAX_BYTES, help="split above this size")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(options: argparse.Namespace) -> int:
    lines = options.file.read_text("utf-8-sig", "replace").split("\n")
    items = list((command_log if command_log.is_log(lines) else data_set).read(lines))
    bad_rows = [item for item in items if isinstance(item, BadRow)]
    for bad in bad_rows:
        print(f"{options.file}: {bad}", file=sys.stderr)
    if not items:
        hint = "it should be UTF-8 text, with CSV rows or MIOpenDriver commands"
        raise TileArgumentError(f"{options.file} holds no convolution", hint=hint)
    chosen = _chosen([item for item in items if isinstance(item, Case)], options)
    if not chosen and not bad_rows:
        raise TileArgumentError(f"{options.file} asks for no {' or '.join(options.direction)}")

    cases, on_device = list(dict.fromkeys(chosen)), options.reference == "device"
    results = [(case, verify(case, options.max_bytes, on_device)) for case in _progress(cases)]
    duplicates = len(chosen) - len(cases)
    report = Report(current_device().name, options.reference, results, duplicates, bad_rows)
    if options.json:
        report.print_json()
        print(report.summary(), file=sys.stderr)
    else:
        report.print_table()
    return int(bool(report.failed or bad_rows))


def _chosen(cases: Iterable[Case], options: argparse.Namespace) -> list[Case]:
    wanted = [
        replace(case, dtype=dtype, problem=replace(case.problem, batch=batch))
        for case in cases
        if case.direction in (options.direction or DIRECTIONS)
        for batch in [options.batch or case.problem.batch]
        for dtype in dict.fromkeys(options.dtype or [case.dtype])
    ]
    kept = set()
    for rank in (1, 2, 3):
        shapes = dict.fromkeys(case.problem for case in wanted if len(case.problem.axes) == rank)
        count = math.ceil(len(shapes) * SUBSETS[options.subset])
        kept |= set(sorted(shapes, key=lambda problem: problem.flops)[:count])
    return [case for case in wanted if case.problem in kept]


def _progress(cases: list[Case]) -> Iterator[Case]:
    """A bar on a terminal, and a line for each case in a log."""
    if (console := Console(stderr=True)).is_terminal:
        yield from track(cases, "Verifying", console=console, transient=True)
        return
    for i, case in enumerate(cases, 1):
        print(f"[{i}/{len(cases)}] {describe(case)} {case.dtype} {case.direction}", file=sys.stderr)
        yield case
