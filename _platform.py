"""Imported first, so that an unsupported system gets a sentence and not a missing module."""

import platform

if platform.system() != "Linux":
    raise ImportError(
        f"thinreduce needs Linux, as Triton does, and this is {platform.system()}: "
        "use WSL 2 on Windows, or a Linux container on macOS."
    )
