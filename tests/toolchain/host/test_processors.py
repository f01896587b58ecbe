"""The vectors of processors that have less than this one. Clang, in test_clang.py, takes the portable ones too."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

_CHOSEN = {
    "test_elementwise.py": "vectors and (widening or nearest_even or fused_multiply or torch.int8 or torch.int16)",
    "test_structure.py": "shape_ops and int32 and (max or min or flip)",
    "test_memory.py": "atomics",
}


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="this processor takes the portable vectors anyway")
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx512f -DPORTABLE_LANES"], ids=["avx2", "portable"])
def test_the_vectors_of_other_processors(flags):
    files = [Path(__file__).parent / name for name in _CHOSEN]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *files,
        "-k",
        " or ".join(f"({each})" for each in _CHOSEN.values()),
    ]
    subprocess.run(command, env={**os.environ, "CC": f"gcc {flags}"}, check=True, timeout=500)
