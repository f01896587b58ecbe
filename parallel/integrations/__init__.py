"""Our collectives inside PyTorch's own machinery: DDP, FSDP2, DTensor and custom ops."""
