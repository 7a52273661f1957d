"""`python -m lightning_zero3`, the same as the `lightning-zero3` command."""

import sys

from lightning_zero3.cli import main

if __name__ == "__main__":
    sys.exit(main())
