"""The state of a running kernel: threads, registers, memories and barriers."""
