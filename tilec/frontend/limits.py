"""The largest programs that the front end accepts. `docs/language.md` lists the same figures."""

MAX_TILE_SIZE = 2**24  # Elements.
MAX_RANK = 24
MAX_STATIC_ITEMS = 1000  # Of one `static_iter`.
MAX_CALL_DEPTH = 1000
# Run-time branches and loops inside each other, inlined calls included. Later stages recurse
# over them, and must stay within Python's own limit.
MAX_NESTING = 100
MAX_LENGTH = 2**16  # Of a tuple, with its nested tuples, and of a string.
MAX_STEPS = 500_000  # Syntax nodes evaluated plus ops emitted, after unrolling and inlining.
