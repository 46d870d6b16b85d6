"""The `tilec` command. Each subcommand is a module with `configure(parser)` and `run(options)`.

`run` may return an exit status.
"""

import argparse
import io
import sys
from collections.abc import Sequence

from tilec.cli import cache, compile, conv, info, run, sample
from tilec.ir.errors import TileError
from tilec.version import __version__

_COMMANDS = {
    "info": info,
    "run": run,
    "sample": sample,
    "compile": compile,
    "conv": conv,
    "cache": cache,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilec", description="Compile and run tile kernels.")
    parser.add_argument("--version", action="version", version=f"tilec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.configure(command)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's text may not fit the output's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(_COMMANDS[options.command].run(options) or 0)
    except (TileError, OSError) as error:
        print(f"tilec {options.command}: {error}", file=sys.stderr)
        return 1
