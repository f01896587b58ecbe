"""Whether a launch can form the thread-block clusters that an overlap config asks for."""

import torch

from ..configs.comm import ClusteredConfig, CommConfig

_LARGEST_PORTABLE = 8


def fit_clusters(config: CommConfig, programs: int, device: torch.device) -> tuple[int, str | None]:
    """The cluster size to launch with, and the reason if it is not the config's."""
    size = config.cga_size if isinstance(config, ClusteredConfig) else 1
    if size == 1:
        return 1, None
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        return 1, "only GPUs from sm_90 on have thread-block clusters"
    if size > _LARGEST_PORTABLE:
        return 1, f"a cluster has at most {_LARGEST_PORTABLE} programs"
    if programs % size:
        return 1, f"it does not divide the {programs} program(s)"
    return size, None
