"""Point to point: every rank sends its tensor to one peer, and receives one. Ring exchange is made of this.

The steps and counts are those of all_reduce/one_shot.py.
"""

import triton
import triton.language as tl

from ..chunks import Message, cut_message, piece, slot
from ..signalling import Comm, Waited, signal, wait
from ..stages import dequantize_stage, poison, quantize_stage


@triton.jit
def permute_kernel(
    comm: Comm, x_ptr: tl.tensor, out_ptr: tl.tensor, message: Message, target: tl.tensor, WIRE: tl.constexpr
) -> Waited:
    """No two ranks may have the same `target`. A codec's seed goes by it, since a rank does not know its source."""
    cut = cut_message(message, 1, WIRE)
    ok = comm.ok
    for step in tl.range(cut.chunks + 1, disable_licm=True):
        if ok & (step < cut.chunks):
            first, tiles = piece(cut, step, 0)
            quantize_stage(x_ptr, cut, first, tiles, slot(comm, cut, target, 0, step, 0, WIRE), target, WIRE)
        if ok & (step >= 1):
            ok = wait(comm, step)
        if step >= 1:
            first, tiles = piece(cut, step - 1, 0)
            if ok:
                arrived_ptr = slot(comm, cut, comm.rank, 0, step - 1, 0, WIRE)
                dequantize_stage(arrived_ptr, out_ptr, cut, first, tiles, comm.rank, WIRE)
            else:
                poison(out_ptr, cut.numel, first, tiles, WIRE)
        if ok & (step < cut.chunks):
            signal(comm, step + 1)
    return Waited(cut.chunks > 0)
