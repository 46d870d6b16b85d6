"""The tile kernels of `tilec.ops`, which the samples share. They use only the public language."""
