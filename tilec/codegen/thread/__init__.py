"""The program of a single thread: built with folding, then given memory, barriers and LLVM text."""
