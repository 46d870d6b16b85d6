"""Stands for cuTile: importing it gives tilec. See `tilec.cutile`."""

import sys
from importlib.util import find_spec
from pathlib import Path

if find_spec("tilec") is None:  # The parent process ran from a checkout.
    sys.path.append(str(Path(__file__).parents[4]))

from tilec.cutile import stand_in

stand_in()
