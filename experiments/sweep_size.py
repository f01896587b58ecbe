"""Bandwidth against message size: `thinreduce sweep size` as a script, which torchrun can start too."""

import sys

from thinreduce.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["sweep", "size", *sys.argv[1:]]))
