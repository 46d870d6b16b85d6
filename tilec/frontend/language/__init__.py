"""The built-ins of the tile language, each a plain function that checks arguments and emits IR.

A compile-time value is an ordinary Python object. A Python number is *loose*: it has no dtype
until it meets one. A `Tile` is typed, and is either a constant or an IR value.
"""
