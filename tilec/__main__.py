"""`python -m tilec` is the `tilec` command."""

import sys

from tilec.cli import main

if __name__ == "__main__":
    sys.exit(main())
