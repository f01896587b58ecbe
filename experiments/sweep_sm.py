"""Bandwidth against SM count: `thinreduce sweep sm` as a script, which torchrun can start too."""

import sys

from thinreduce.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["sweep", "sm", *sys.argv[1:]]))
