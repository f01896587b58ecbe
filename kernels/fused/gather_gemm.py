"""An all-gather and the GEMM that consumes it, in one launch.

The first few programs are movers: they run the ordinary all-gather into the GEMM's left operand. The others multiply.
A mover's count t+1 already says that it has decoded t chunks, so a multiplier waits for the counts that its rank's own
movers send, and starts on a tile as soon as those rows are there.
"""

import triton
import triton.language as tl

from ..chunks import Cut, Message, cut_message
from ..collectives.all_gather import all_gather_steps
from ..signalling import Comm, signal, wait
from .gemm_tiles import Gemm, count_tiles, multiply_tile, place_of, poison_product, store_product


@triton.jit
def gather_gemm_kernel(
    comm: Comm,
    x_ptr: tl.tensor,
    gemm: Gemm,
    out_ptr: tl.tensor,
    message: Message,
    movers: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    cut = cut_message(message, 1, WIRE, movers)
    if tl.program_id(0) < movers:
        stride = gemm.band_rows.to(tl.int64) * gemm.depth
        if all_gather_steps(comm, cut, x_ptr, gemm.a_ptr, stride, WIRE):
            signal(comm, cut.chunks + 1, peers=1 << comm.rank)
    else:
        multiply_as_rows_arrive(comm, cut, gemm, out_ptr, BLOCK_ROWS, TRANSPOSED, WIRE)


@triton.jit
def multiply_as_rows_arrive(
    comm: Comm,
    cut: Cut,
    gemm: Gemm,
    out_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    ok, arrived, movers = comm.ok, 0, cut.programs
    first, stride = tl.program_id(0) - movers, tl.num_programs(0) - movers
    for tile in tl.range(first, count_tiles(gemm, BLOCK_ROWS), stride, disable_licm=True):
        place = place_of(gemm, tile, BLOCK_ROWS)
        values = min(place.row + BLOCK_ROWS, gemm.band_rows).to(tl.int64) * gemm.depth
        needed = tl.cdiv(values, cut.piece_tiles * WIRE.TILE).to(tl.int32)
        # Movers take the chunks round-robin, so each one's latest chunk vouches for its earlier ones.
        for chunk in range(max(arrived, needed - movers), needed):
            if ok:
                ok = wait(comm, chunk // movers + 2, peers=1 << comm.rank, program=chunk % movers)
        arrived = needed
        if ok:
            store_product(out_ptr, gemm, place, place.band, multiply_tile(gemm, place, BLOCK_ROWS, TRANSPOSED))
        else:
            poison_product(out_ptr, gemm, place, place.band, BLOCK_ROWS)
