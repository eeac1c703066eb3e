"""The PTX instructions that TIR lacks, each as a device function. They need no header, so NVRTC alone compiles them."""

import re


def _since(architecture: int, body: str, before: str = "") -> str:
    return f"\n#if __CUDA_ARCH__ >= {architecture}0\n{body}\n#else\n{before}\n#endif\n"


def _mma(shape: str, a: list[str], b: list[str]) -> str:
    numbers = [f"%{4 + index}" for index in range(len(a) + len(b))]
    operands = f"{{%0,%1,%2,%3}}, {{{','.join(numbers[: len(a)])}}}, {{{','.join(numbers[len(a) :])}}}, {{%0,%1,%2,%3}}"
    inputs = ", ".join(f'"r"({name})' for name in a + b)
    sums = ", ".join(f'"+f"(c.{field})' for field in "xyzw")
    return f'asm("mma.sync.aligned.{shape}.row.col.f32.f16.f16.f32 {operands};" : {sums} : {inputs});'


def _on_words(instruction: str, *operands: str) -> str:
    inputs = ", ".join(f'"r"({name})' for name in operands)
    return f'uint r; asm("{instruction};" : "=r"(r) : {inputs}); return r;'


def _stream(fields: str) -> str:
    """Volatile, so that the load stays ahead of the wait and of the arithmetic that hides it."""
    count, results = len(fields), ", ".join(f'"=r"(r.{field})' for field in fields)
    operands = f"{{{','.join(f'%{index}' for index in range(count))}}}, [%{count}]"
    return f'asm volatile("ld.global.nc.L1::no_allocate.v{count}.u32 {operands};" : {results} : "l"(p + at));'


INSTRUCTIONS = {
    "void mma(float4& r, uint4 a, uint2 b, float4 c)": _since(
        80,
        _mma("m16n8k16", ["a.x", "a.y", "a.z", "a.w"], ["b.x", "b.y"]),
        _mma("m16n8k8", ["a.x", "a.y"], ["b.x"]) + _mma("m16n8k8", ["a.z", "a.w"], ["b.y"]),
    )
    + "r = c;",
    "uint pack_halves(float low, float high)": "uint r;"
    + _since(
        80,
        'asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));',
        'asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"'
        ' : "=r"(r) : "f"(low), "f"(high));',
    )
    + "return r;",
    "void unpack_halves(float2& r, uint word)": (
        'asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"'
        ' : "=f"(r.x), "=f"(r.y) : "r"(word));'
    ),
    "uint subtract_halves(uint a, uint b)": _on_words("sub.f16x2 %0, %1, %2", "a", "b"),
    "uint multiply_halves(uint a, uint b)": _on_words("mul.f16x2 %0, %1, %2", "a", "b"),
    "uint mask_and_set(uint a, uint mask, uint set)": _on_words("lop3.b32 %0, %1, %2, %3, 0xEA", "a", "mask", "set"),
    "float quick_exp2(float x)": 'asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x;',
    "void load2(uint2& r, const uint* p, int at)": "r = *(const uint2*)(p + at);",
    "void load4(uint4& r, const uint* p, int at)": "r = *(const uint4*)(p + at);",
    "void stream2(uint2& r, const uint* p, int at)": _stream("xy"),
    "void stream4(uint4& r, const uint* p, int at)": _stream("xyzw"),
    "void prefetch(const void* p, int bytes)": _since(
        90, 'asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(p), "r"(bytes));'
    ),
    "void add_in_memory(float4* p, float4 v)": _since(
        90,
        'asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" :: "l"(p), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));',
        "atomicAdd(&p->x, v.x); atomicAdd(&p->y, v.y); atomicAdd(&p->z, v.z); atomicAdd(&p->w, v.w);",
    ),
    "void copy_async(void* to, const void* from)": _since(
        80,
        'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"'
        ' :: "r"((uint)__cvta_generic_to_shared(to)), "l"(from) : "memory");',
        "*(uint4*)to = *(const uint4*)from;",
    ),
    "void commit_copies()": _since(80, 'asm volatile("cp.async.commit_group;" ::: "memory");'),
    **{
        f"void await_copies_but_{count}()": _since(80, f'asm volatile("cp.async.wait_group {count};" ::: "memory");')
        for count in (0, 1)
    },
    "void admit_next_launch()": _since(90, 'asm volatile("griddepcontrol.launch_dependents;");'),
    "void await_earlier_launches()": _since(90, 'asm volatile("griddepcontrol.wait;" ::: "memory");'),
}


def definitions(kernel: str) -> str:
    """Those that the kernel's source calls."""
    called = set(re.findall(r"(\w+)\(", kernel))
    return "typedef unsigned int uint;\n" + "".join(
        f"static __device__ __forceinline__ {signature} {{{body}}}\n"
        for signature, body in INSTRUCTIONS.items()
        if signature.split("(")[0].split()[-1] in called
    )
