"""Describes a launch of any compiler's cubin to `codegen.timing`. See `docs/speed-model.md`.

    tile IR, grid, arguments -> `problem` -> trips and traffic ----------.
    cubin -> `sass` -> `paths` -> the usual path of a warp -> `warp` -> `work` -> Work

`runtime.estimates` is the way in.
"""
