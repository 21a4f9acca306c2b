"""`python -m ort_convert` is the `ort-convert` command."""

import sys

from ort_convert.cli import console

if __name__ == "__main__":
    sys.exit(console())
