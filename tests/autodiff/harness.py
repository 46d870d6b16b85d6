"""Runs a kernel's adjoint on NumPy arrays, and compares it with central differences."""

import numpy as np

import tilec
from tilec import frontend
from tilec.autodiff import adjoint
from tilec.runtime.arguments import read_arguments
from tilec.runtime.parameters import map_views

STEP = 1e-6


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def each(function, *leaves):
    """Apply `function` to arrays, or along lists of arrays."""
    return list(map(function, *leaves)) if isinstance(leaves[0], list) else function(*leaves)


def flat(leaves):
    parts = [x for leaf in leaves for x in (leaf if isinstance(leaf, list) else [leaf])]
    return np.concatenate([np.ravel(x).astype(np.float64) for x in parts])


class Problem:
    """One launch, seen as a function from its float arrays before to the same arrays after."""

    def __init__(self, kernel, grid, args, wrt=None):
        call = read_arguments(kernel, args)
        self.grid, self.ir = grid, frontend.build_ir(kernel, call.specs)
        self.leaves = map_views(call.leaves, lambda view: view.numpy())
        types = [getattr(x.type, "element", x.type) for x in self.ir.body.args]
        self.floats = [i for i, t in enumerate(types) if hasattr(t, "ndim") and t.dtype.is_float]
        self.wrt = self.floats if wrt is None else wrt
        self.rng = np.random.default_rng(0)
        self.weights = self._random(self.floats)

    def _random(self, positions):
        def like(x):
            return self.rng.standard_normal(x.shape).astype(x.dtype)

        return {i: each(like, self.leaves[i]) for i in positions}

    def adjoint(self, **options):
        axes = [axis for axis, extent in enumerate(self.grid) if extent > 1]
        return adjoint(self.ir, self.wrt, axes, **options)

    def arguments(self, derived):
        buffers = [
            each(lambda x, dtype=dtype: x.astype(dtype.numpy), self.weights[i])
            for i, dtype in derived.buffers.items()
        ]
        claims = [
            each(lambda x: np.zeros_like(x, np.int64), self.leaves[i]) for i in derived.contested
        ]
        return [*self.leaves, *buffers, *claims]

    def gradients(self, device="interpreter", **options):
        """The gradient of the sum of all float arrays, times `weights`, for each of `wrt`."""
        derived = self.adjoint(**options)
        extra = self.arguments(derived)[len(self.leaves) :]
        with tilec.device(device) if isinstance(device, str) else device:
            if derived.claiming:
                self.results = self._launch(self.ir, self.grid, [])
                claims = extra[-len(derived.contested) :]
                results = [self.results[i] for i in derived.contested]
                self._launch(derived.claiming, self.grid, claims + results)
            if derived.copied is None:
                self._launch(derived.kernel, self.grid, extra)
            else:
                self._launch(derived.kernel, (1,), [*extra, *(*self.grid, 1, 1)[:3]])
        found = dict(zip(derived.buffers, extra, strict=False))
        return [found[i] for i in self.wrt]

    def _launch(self, kernel, grid, extra):
        leaves = [each(lambda x: x.copy(), leaf) for leaf in self.leaves]
        tilec.launch(None, grid, kernel, leaves + extra)
        return leaves

    def _after(self, direction, step):
        leaves = [each(lambda x: x.copy(), leaf) for leaf in self.leaves]
        for i, change in direction.items():
            leaves[i] = each(lambda x, d: np.array(x + step * d), leaves[i], change)
        with tilec.device("interpreter"):
            tilec.launch(None, self.grid, self.ir, leaves)
        return flat(leaves[i] for i in self.floats)

    def check(self, device="interpreter", **options):
        """Along a random direction, where no wrong gradient can hide, to fourth order."""
        gradients, direction = flat(self.gradients(device, **options)), self._random(self.wrt)
        found = gradients @ flat(direction.values())
        # Where a loop is nearly chaotic, the differences need a shorter step to converge.
        for step in (STEP, STEP / 4):
            near, far = (
                self._after(direction, h) - self._after(direction, -h) for h in (step, 2 * step)
            )
            terms = (8 * near - far) / (12 * step) * flat(self.weights.values())
            if abs(found - terms.sum()) <= 1e-7 * np.abs(terms).sum() + 1e-8:
                return
        raise AssertionError(f"the adjoint gives {found}, and the differences {terms.sum()}")


def check(kernel, grid, *args, device="interpreter", **options):
    Problem(kernel, grid, args).check(device, **options)
