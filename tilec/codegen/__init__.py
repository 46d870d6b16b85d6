"""Tile IR to PTX. Importing this package does not load LLVM; `tilec.codegen.driver` does."""
