"""Bandwidth against chunk size: `thinreduce sweep chunk` as a script, which torchrun can start too."""

import sys

from thinreduce.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["sweep", "chunk", *sys.argv[1:]]))
