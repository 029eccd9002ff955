"""Find sums across threads whose copies can differ in their last bit.

Threads add up by swapping values, and each ends with a copy of the sum: a + b in one, b + a in the
other. But if a and b are products, the compiler may fuse each thread's own into its addition, and
leave it unrounded. The copies then differ, and when several are stored in one place, which of them
stays is not defined.
"""

import re

_INSTRUCTION = re.compile(r"^\s*(?:@\S+\s+)?([a-z][\w.]*)\s+(\{[^}]*\}|%[\w|%]+),([^;]*);", re.M)
_REGISTER = re.compile(r"%\w+")


def uneven_sums(ptx: str) -> int:
    """Count the additions that take a fusable product from another thread."""
    products: set[str] = set()
    swapped: set[str] = set()
    found = 0
    for name, first, rest in _INSTRUCTION.findall(ptx):
        targets, sources = set(_REGISTER.findall(first)), set(_REGISTER.findall(rest))
        if re.fullmatch(r"mul(\.ftz)?\.f\w+", name):  # One with `.rn` is never fused.
            products |= targets
        elif name.startswith("shfl.sync.bfly") and sources & products:
            swapped |= targets
        elif name.startswith("mov."):
            for kind in (products, swapped):
                if sources & kind:
                    kind |= targets
        elif re.match(r"(add|fma)\b.*\.f\d", name) and sources & swapped:
            found += 1
    return found
