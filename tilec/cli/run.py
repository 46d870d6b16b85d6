"""Run a Python program in which `import cuda.tile` gives tilec.

    tilec run train.py --steps 10
    tilec run -m pytest tests

All that follows the script or the module is the program's own. It runs as under `python`.
"""

import argparse
import os
import subprocess
import sys

from tilec.cutile import replace_cutile


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    if not options.program:
        options.refuse("name a script, or a module after -m")
    replace_cutile()
    command = [sys.executable, *(["-m"] if options.m else []), *options.program]
    if os.name == "posix":  # Python takes this process over, with its id and its signals.
        os.execv(sys.executable, command)
    return subprocess.call(command)
