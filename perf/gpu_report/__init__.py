"""From a bare GPU to tuned, checked numbers, in the order of their worth.

The work is cut into *units*, each of which runs in a worker process under a time limit. So a kernel
that crashes or hangs costs only its own unit. Every result is on disk as soon as it is known, and a
second run does only what is left.
"""
