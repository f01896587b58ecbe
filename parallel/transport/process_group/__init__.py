"""The transport for ranks that share no memory: stage kernels around exchanges through Gloo or NCCL."""
