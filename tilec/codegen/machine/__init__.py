"""Machine IR, and the passes that make it: tile IR with rings, roles, waits and layouts."""
