"""NumPy's interface, on tensors that stand for arrays."""
