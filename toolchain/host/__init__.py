"""The CPU backend: Triton IR becomes C, which the system compiler vectorizes."""
