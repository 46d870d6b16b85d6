"""Random torch programs that write in place, through views, at sizes that change from call to call.

The oracle is eager torch: the results, and every input afterwards.
"""

import random

import pytest
import torch

import tilec

# A name in braces is an earlier tensor, or `n` or `at`: an integer, and positions, within axis 0.
VALUES = """
    {x} + {y}; ({x} * {y}).tanh(); {x}.mean({d}, keepdim=True); {x}.softmax({d}); {x}.var({d})
    {x}.cumsum({d}) / {x}.shape[{d}]; {x}.flip({d}); {x}.roll(n, {d}); torch.cat([{x}, {y}], {d})
    {x} @ {y}.mT / {x}.shape[-1]; {x}.mT @ {y} / {x}.shape[-2]; {x}.clone(); {x}[at]; {x}.tril(n)
    {x}.reshape(-1, {y}.shape[-1]).clone(); {x}.flatten(0, 1).cos(); {x}.repeat(2, 1, 1)
    F.pad({x}, (1, n)); {x} - torch.arange({x}.shape[-1]) / 100 + n / 8; {x}.amax({d})
    F.layer_norm({x}, {x}.shape[-1:], eps=0.1); {x}.sort({d}).values; {x}.topk(2, {d}).values
    F.scaled_dot_product_attention({x}[None, None], {y}[None, None], {y}[None, None])[0, 0]
"""
VIEWS = """
    {x}.transpose(0, -1); {x}[1:]; {x}[n:]; {x}[:n]; {x}[n]; {x}[..., 1::2]; {x}[n : n + 1]
    {x}[:, 1]; {x}.view(-1); {x}[None]; {x}[{x}.shape[0] // 2 :]; {x}.view({x}.shape[0], -1)
"""
WRITES = """
    {x}.add_({y}.clone()); {x}.mul_(0.5); {x}.copy_({y}.clone()); {x}.copy_({x}.flip({d}))
    {x}[at] = {y}[:2].clone(); {x}[at] = 0.25; {x}[at] += 1; {x}.index_add_(0, at, {y}[:2].clone())
    {x}[n] = {y}[0].clone(); {x}[n] = {x}[n - 1] * 2; {x}[n : n + 1] = 3; {x}[:, 1].sub_(n / 4)
    {x}.index_copy_(0, at, {x}[:2].sin()); {x}.masked_fill_({y} > 9, 1); {x}[1:] = {x}[:-1].clone()
    {x}.copy_({x}.softmax({d})); {x}[1][at] = -1
"""
# They cross the classes of size and of alignment, and meet each other.
LENGTHS = (5, 6, 7, 8, 9, 16, 17, 24, 32, 33, 48, 64, 127, 128, 129, 144)


def forms(text):
    return [form.strip() for form in text.replace("\n", ";").split(";") if form.strip()]


def arguments(seed, rows, columns, n):
    draw = torch.Generator().manual_seed(seed)
    shapes = (rows, columns), (rows, columns), (columns, rows), (rows, 8, columns), (rows, 8)
    a, b, c, d, e = (torch.randn(shape, generator=draw) for shape in shapes)
    return a, b.T.contiguous().T, c, d, torch.cat([e, e], 1)[:, 3:11], torch.tensor([4, 1]), n


def function_of(lines, results=()):
    body = "".join(f"    {line}\n" for line in [*lines, f"return [{', '.join(results)}]"])
    names = {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
    exec(f"def program(t0, t1, t2, t3, t4, at, n):\n{body}", names)
    return names["program"]


def random_program(rng):
    """A line is kept if eager torch takes it at two sets of unequal sizes."""
    lines, names = [], [f"t{i}" for i in range(5)]
    for _ in range(rng.randint(3, 12)):
        for _ in range(20):
            kind = rng.choices([VALUES, VIEWS, WRITES], [4, 2, 3])[0]
            x, y = rng.choice(names[-3:] if rng.random() < 0.5 else names), rng.choice(names)
            line = rng.choice(forms(kind)).format(x=x, y=y, d=rng.choice([0, -1]))
            new = names if kind is WRITES else [*names, f"t{len(names)}"]
            line = line if kind is WRITES else f"{new[-1]} = {line}"
            try:
                trial = function_of([*lines, line], new)
                found = [*trial(*arguments(0, 5, 11, 4)), *trial(*arguments(0, 13, 5, 2))]
            except (RuntimeError, IndexError):
                continue
            if all(0 < x.numel() < 3000 and x.isfinite().all() for x in found):
                lines, names = [*lines, line], new
                break
    return lines, [names[-1], *rng.sample(names, rng.randint(0, 2))]


def check_random_program(seed, compile_strictly):
    rng = random.Random(seed)
    lines, results = random_program(rng)
    program = function_of(lines, results)
    compiled = compile_strictly(program, dynamic=seed % 4 > 0)
    for call in range(6 if seed % 4 else 1):
        sizes = rng.choice(LENGTHS), rng.choice(LENGTHS[:10]), rng.randint(2, 4)
        ours, theirs = arguments(call, *sizes), arguments(call, *sizes)
        try:
            wanted = program(*theirs)
        except RuntimeError:  # Such as a reshape that fitted by chance.
            continue
        told = f"{sizes}, returning {results}:\n" + "\n".join(lines) + "\n{}"
        found = compiled(*ours), ours
        torch.testing.assert_close(found, (wanted, theirs), atol=2e-4, rtol=2e-4, msg=told.format)


def long(seeds):
    return [pytest.param(seed, marks=pytest.mark.long) for seed in seeds]


@pytest.mark.parametrize("seed", [1, *long(range(2, 100))])
def test_on_the_interpreter(seed, compile_strictly):
    check_random_program(seed, compile_strictly)


@pytest.mark.parametrize("seed", long(range(1000, 1016)))
def test_on_the_simulator(seed, compile_strictly):
    with tilec.device("sim:sm_90" if seed % 2 else "sim:sm_80", seed=seed):
        check_random_program(seed, compile_strictly)
