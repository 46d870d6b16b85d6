"""Small PTX kernels, written in line."""

import numpy as np

from tilec.sim import TensorMap, run_ptx

PROLOGUE = """.version 8.4
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{module}
.visible .entry kernel({parameters}) {directives}
{{
.reg .pred %p<8>, %warp0, %thread0; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %b, %s, %mine;
.reg .b64 %d<8>, %arg<8>, %at<8>;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %s, smem; mad.lo.u32 %mine, %t, 4, %s;
setp.lt.u32 %warp0, %t, 32; setp.eq.u32 %thread0, %t, 0;
"""


def kernel(body, arguments=0, directives="", module=""):
    """Wrap `body`, which finds these registers ready.

    %t and %b: the thread and the block. %s: shared memory, and %mine: the thread's word of it.
    %argN: argument N, and %atN: the thread's word of it. %warp0 and %thread0: predicates.
    """
    parameters = ", ".join(f".param .align 8 .b64 arg{i}" for i in range(arguments))
    loads = "".join(
        f"ld.param.b64 %arg{i}, [arg{i}]; mad.wide.u32 %at{i}, %t, 4, %arg{i}; "
        for i in range(arguments)
    )
    head = PROLOGUE.format(parameters=parameters, directives=directives, module=module)
    return f"{head}{loads}\n{body}\nret;\n}}\n"


def run(body, *args, threads=64, blocks=1, shared=16384, directives="", module="", **options):
    ptx = kernel(body, len(args), directives, module)
    return run_ptx(ptx, grid=(blocks,), block=(threads,), args=args, shared_bytes=shared, **options)


def words(count=64):
    return np.zeros(count, np.uint32)


def aligned(array, multiple=32):
    """A copy at a multiple of some bytes, of which NumPy promises only 16."""
    room = np.empty(array.nbytes + multiple, np.uint8)
    copy = room[-room.ctypes.data % multiple :][: array.nbytes].view(array.dtype)
    copy[...] = array.ravel()
    return copy.reshape(array.shape)


def map_in_memory(*args, **options):
    """An array that holds a `TensorMap`. A kernel must acquire it."""
    return aligned(np.frombuffer(bytes(TensorMap(*args, **options)), np.uint8), 64)


def evaluate(opcode, result, *operands):
    """Apply one instruction to arrays, a thread per element. `result` is its NumPy type."""
    out = np.zeros(len(operands[0]), result)
    lines = []
    for i, array in enumerate([out, *operands]):
        size = array.itemsize
        lines.append(f".reg .b{max(8 * size, 16)} %x{i}; mad.wide.u32 %at{i}, %t, {size}, %arg{i};")
        lines.append(f"ld.global.b{8 * size} %x{i}, [%at{i}];")
    names = [f"%x{i}" for i in range(1 + len(operands))]
    if out.dtype == bool:
        lines.append(f"{opcode} %p0, {', '.join(names[1:])}; selp.b16 %x0, 1, 0, %p0;")
    else:
        lines.append(f"{opcode} {', '.join(names)};")
    lines.append(f"st.global.b{8 * out.itemsize} [%at0], %x0;")
    run("\n".join(lines), out, *operands, threads=len(out), shared=0, check=False)
    return out
