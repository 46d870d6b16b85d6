"""PTX as LLVM's NVPTX back end writes it, for old and new targets."""

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from tilec.sim import SimError, run_ptx

TRIPLE = "nvptx64-nvidia-cuda"
TYPES = {
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "half": np.float16,
    "bfloat": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}
INTEGER_OPERATIONS = {
    "add T %a, %b": np.add,
    "mul T %a, %b": np.multiply,
    "srem T %a, %b": np.fmod,
    "sdiv T %a, splat (E 7)": lambda a, b: (a - np.fmod(a, 7)) // 7,
    "ashr T %a, splat (E 3)": lambda a, b: a >> 3,
    "call T @llvm.smax(T %a, T %b)": np.maximum,
    "call T @llvm.abs(T %a, i1 0)": lambda a, b: abs(a),
    "call T @llvm.ctpop(T %a)": lambda a, b: np.bitwise_count(a.view(f"u{a.itemsize}")),
    "select <4 x i1> %less, T %b, T %a": np.maximum,
    "sext <4 x i1> %less to T": lambda a, b: -(a < b).astype(int),
}
FLOAT_OPERATIONS = {
    "fadd T %a, %b": np.add,
    "fmul T %a, %b": np.multiply,
    "fdiv T %a, %b": np.divide,
    "fneg T %a": lambda a, b: -a,
    "call T @llvm.floor(T %a)": lambda a, b: np.floor(a),
    "call T @llvm.round(T %a)": lambda a, b: np.trunc(a + np.copysign(0.5, a, dtype=float)),
    "call T @llvm.minimum(T %a, T %b)": np.minimum,
    "call T @llvm.maxnum(T %a, T %b)": np.maximum,
    "call T @llvm.copysign(T %a, T %b)": np.copysign,
    "select <4 x i1> %less, T %b, T %a": np.maximum,
    "uitofp <4 x i1> %less to T": np.less,
}


def to_ptx(ir, sm=80):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(f"sm_{sm}", "+ptx87", opt=2)
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{ir}')
    module.triple = TRIPLE
    module.verify()
    return machine.emit_assembly(module)


def conversion(source, result):
    """The cast that LLVM has between two types, if there is one."""
    sizes = [np.dtype(TYPES[name]).itemsize for name in (source, result)]
    if (source[0] == "i") != (result[0] == "i"):
        return "sitofp" if source[0] == "i" else "fptosi"
    names = ("sext", "trunc") if source[0] == "i" else ("fpext", "fptrunc")
    return names[sizes[0] > sizes[1]] if sizes[0] != sizes[1] else None


@pytest.mark.parametrize("sm", [50, 75, 80, 90, 120])
@pytest.mark.parametrize("element", TYPES)
def test_vector_arithmetic_and_casts(element, sm):
    rng, integral = np.random.default_rng(0), element[0] == "i"
    a, b = (rng.uniform(1, 99, (2, 128)) * rng.choice([-1, 1], (2, 128))).astype(TYPES[element])
    operations = INTEGER_OPERATIONS if integral else FLOAT_OPERATIONS
    rows = [(text, element, oracle(a, b)) for text, oracle in operations.items()]
    rows += [(f"{op} T %a to <4 x {t}>", t, a) for t in TYPES if (op := conversion(element, t))]
    lines = [
        "%t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
        *(
            f"%{x}.at = getelementptr T, ptr %{x}s, i32 %t\n%{x} = load T, ptr %{x}.at"
            for x in "ab"
        ),
        f"%less = {'icmp slt' if integral else 'fcmp olt'} T %a, %b",
    ]
    for i, (text, t, _) in enumerate(rows):
        lines += [f"%r{i} = {text}", f"%at{i} = getelementptr <4 x {t}>, ptr %out{i}, i32 %t"]
        lines += [f"store <4 x {t}> %r{i}, ptr %at{i}"]
    body = "\n".join(lines).replace("T", f"<4 x {element}>").replace("E", element)
    a, b, *outputs = map(aligned, [a, b, *(np.zeros(128, TYPES[t]) for _, t, _ in rows)])
    parameters = "".join(f", ptr %out{i}" for i in range(len(rows)))
    ir = f"define ptx_kernel void @k(ptr %as, ptr %bs{parameters}) {{\n{body}\nret void\n}}"
    run_ptx(to_ptx(ir, sm), grid=(1,), block=(32,), args=[a, b, *outputs])
    for (text, t, want), got in zip(rows, outputs, strict=True):
        assert got.tolist() == want.astype(TYPES[t]).tolist(), text


def aligned(array):
    """A copy for 256-bit accesses, which need more alignment than NumPy gives."""
    padded = np.zeros(array.nbytes + 32, np.uint8)
    copy = padded[-padded.ctypes.data % 32 :][: array.nbytes].view(array.dtype)
    copy[:] = array
    return copy


def test_calls_tables_and_local_arrays():
    ir = """
    @primes = addrspace(4) constant [4 x i32] [i32 2, i32 3, i32 5, i32 7]
    define internal {i32, i32} @look_up(i32 %i, ptr %slot) noinline {
      %at = getelementptr i32, ptr addrspace(4) @primes, i32 %i
      %prime = load i32, ptr addrspace(4) %at
      %odd = trunc i32 %i to i1
      br i1 %odd, label %early, label %late
    early:
      store i32 100, ptr %slot
      ret {i32, i32} {i32 0, i32 1}
    late:
      store i32 %prime, ptr %slot
      ret {i32, i32} {i32 0, i32 2}
    }
    define ptx_kernel void @k(ptr %out) {
      %slots = alloca [4 x i32]
      %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      %slot = getelementptr i32, ptr %slots, i32 %t
      %pair = call {i32, i32} @look_up(i32 %t, ptr %slot)
      %factor = extractvalue {i32, i32} %pair, 1
      %value = load i32, ptr %slot
      %product = mul i32 %value, %factor
      %at = getelementptr i32, ptr %out, i32 %t
      store i32 %product, ptr %at
      ret void
    }"""
    out = np.zeros(4, np.int32)
    run_ptx(to_ptx(ir), grid=(1,), block=(4,), args=[out])
    assert out.tolist() == [4, 100, 10, 100]


def test_printing_and_assertions(capsys):
    ir = r"""
    %values = type {i32, double, i64, ptr, i32}
    @format = addrspace(1) constant [25 x i8] c"%03d %.2f %llu%% %s %x\0A\00\00"
    @word = addrspace(1) constant [6 x i8] c"caf\C3\A9\00"
    declare i32 @vprintf(ptr, ptr)
    declare void @__assertfail(ptr, ptr, i32, ptr, i64)
    define ptx_kernel void @k() {
      %block = alloca %values, align 8
      %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      %word = addrspacecast ptr addrspace(1) @word to ptr
      %some = insertvalue %values {i32 0, double 1.5, i64 -1, ptr null, i32 255}, i32 %t, 0
      %all = insertvalue %values %some, ptr %word, 3
      store %values %all, ptr %block
      call i32 @vprintf(ptr addrspacecast (ptr addrspace(1) @format to ptr), ptr %block)
      call void @__assertfail(ptr %word, ptr %word, i32 12, ptr null, i64 1)
      unreachable
    }"""
    ptx = to_ptx(ir, sm=50)
    with pytest.raises(SimError, match=r"assertion failed in block .*: café \(café:12\)"):
        run_ptx(ptx, grid=(1,), block=(2,), args=[])
    assert capsys.readouterr().out == "".join(f"00{t} 1.50 {2**64 - 1}% café ff\n" for t in "01")
