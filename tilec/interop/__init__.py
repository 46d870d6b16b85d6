"""What the JAX and PyTorch bindings share: a kernel as a function from arrays to new arrays.

    options    what the author said about the kernel: its outputs, its grid, its backward kernel
    outputs    the marks that say which arguments of a call are outputs
    tuning     the options of one call of a kernel that has several configurations
    trees      nested arguments as flat leaves
    tasks      one call, reduced to shapes: it allocates, launches, and gives gradients
    steps      one launch of a task
    adjoints   the steps of a derived gradient
    showing    the adjoint that a task would run, compiled to be read

Nothing here imports a framework. Each binding supplies an `ArrayLibrary`, which makes arrays.
"""
