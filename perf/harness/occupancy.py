"""Work out how many warps of a kernel fit on one multiprocessor of a Hopper GPU (sm_90)."""

import math

MOST_WARPS, MOST_PROGRAMS = 64, 32
PARTITIONS, REGISTERS_IN_A_PARTITION = 4, 16_384
SHARED_BYTES, RESERVED_SHARED_BYTES = 228 * 1024, 1024


def resident_warps(registers: int, warps: int, shared_bytes: int) -> int:
    """Return the occupancy, in warps, of a kernel whose programs have `warps` warps each."""
    warp_registers = 32 * 8 * math.ceil(registers / 8)  # A thread gets them in eights.
    by_registers = PARTITIONS * (REGISTERS_IN_A_PARTITION // warp_registers)
    by_shared_memory = SHARED_BYTES // (shared_bytes + RESERVED_SHARED_BYTES)
    return warps * min(min(by_registers, MOST_WARPS) // warps, by_shared_memory, MOST_PROGRAMS)
