"""Which nodes share a kernel, how stored nodes lie in memory, and which share a buffer."""
