"""Holds Triton kernels on GPU 0 to torch's results, in each type, and names those that agree."""

import traceback

import torch
import triton
import triton.language as tl
from triton.language import exp
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import tanh

WORK = []
work = WORK.append


@triton.jit
def arithmetic_kernel(left, right, out, count, factor, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    x = tl.load(left + places, mask=places < count, other=-1.5)
    y = tl.load(right + places, mask=places < count)
    chosen = tl.where(x > y and not x < 0, -x * y + 0.25, max(x, y) - tl.abs(y))
    tl.store(out + places, chosen + (x < y).to(x.dtype) * factor.to(x.dtype), mask=places < count)


@work
def arithmetic(rows):
    x, y, out = rows(3, 100)
    arithmetic_kernel[lambda meta: (triton.cdiv(100, meta["width"]),)](x, y, out, 100, 2.0, 32)
    chosen = torch.where((x > y) & (x >= 0), -x * y + 0.25, x.maximum(y) - y.abs())
    assert out.equal(chosen + (x < y) * 2)  # Each step is rounded as torch rounds it.
    return out, out


@triton.autotune([triton.Config({"width": width}) for width in (64, 128)], ["count"])
@triton.jit
def softmax_kernel(source, out, count, width: tl.constexpr):
    places = tl.arange(0, width)
    for row in range(4):
        start = row.to(tl.int64) * count
        x = tl.load(source + start + places, mask=places < count, other=-float("inf"))
        powers = exp((x - x.max(0)).to(tl.float32))
        tl.store(out + start + places, powers / tl.sum(powers, 0), mask=places < count)


@work
def autotuned_softmax(rows):
    x, out = rows(2, 4, 50)
    softmax_kernel[(1,)](x, out, 50)
    return out, x.softmax(1)


@triton.jit
def square(pointer):
    return pointer + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]


@triton.jit
def product_kernel(left, right, out):
    tl.store(square(out), tl.dot(tl.load(square(left)), tl.load(square(right)).T))


@work
def product(rows):
    x, y, out = rows(3, 16, 16)
    product_kernel[(1,)](x, y, out)
    return out, x @ y.t()


@triton.jit
def larger(one, other):
    return tl.where(one > other, one, other)


@triton.jit
def reductions_kernel(source, out):
    places = tl.arange(0, 8)
    x = tl.load(source + places)
    tl.store(out + places, tl.cumsum(x, 0))
    tl.store(out + 8, tl.sum(x))
    tl.store(out + 9, tl.argmin(x, 0))
    tl.store(out + 10, tl.reduce(x, 0, larger))
    tl.atomic_add(out + 11 + places % 4, x)


@work
def reductions_and_atomics(rows):
    x, out = rows(8), rows(15).zero_()
    reductions_kernel[(1,)](x, out)
    scalars = torch.stack([x.sum(), x.argmin(), x.max()])
    return out, torch.cat([x.cumsum(0), scalars, x[:4] + x[4:]])


@triton.jit
def library_kernel(source, out):
    places = tl.arange(0, 16)
    x = tl.load(source + places).to(tl.float32)
    mixed = tanh(x) + libdevice.pow(tl.abs(x), 1.5) + libdevice.log1p(x * x) + tl.sigmoid(x)
    tl.store(out + places, mixed + libdevice.rsqrt(x * x + 1) + libdevice.llrint(x) + tl.erf(x))


@work
def libdevice_functions(rows):
    narrow, out = rows(2, 16)
    library_kernel[(1,)](narrow, out)
    x = narrow.float()
    mixed = x.tanh() + x.abs() ** 1.5 + (x * x).log1p() + x.sigmoid() + (x * x + 1).rsqrt()
    return out, (mixed + x.round() + x.erf()).to(out.dtype)


@triton.jit
def copy_kernel(source, out):
    tl.store(out + tl.arange(0, 64), tl.load(source + tl.arange(0, 64)).to(out.dtype.element_ty))


@work
def conversions(rows):
    x, out = rows(2, 64)
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        copy_kernel[(1,)](x, between := torch.empty_like(x, dtype=dtype))
        copy_kernel[(1,)](between, out)
        assert out.equal(x.to(dtype).to(x.dtype))
    copy_kernel[(1,)](x, whole := torch.empty_like(x, dtype=torch.int32))
    return whole, x.int()


@work
def compiled_and_captured(rows):
    def step(x):
        out = torch.empty_like(x)
        copy_kernel[(1,)](x.sin(), out)
        return out + 1

    x, new = rows(2, 64)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(x)
    x.copy_(new)
    graph.replay()
    return (out, torch.compile(step, fullgraph=True)(new)), (new.sin() + 1,) * 2


@triton.jit
def assembly_kernel(out):
    x = tl.load(out + tl.arange(0, 4))
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


for piece in WORK:
    try:
        for dtype, error in ((torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)):
            torch.manual_seed(0)
            pair = piece(lambda *shape, dtype=dtype: torch.randn(shape).to("cuda", dtype))
            torch.testing.assert_close(*pair, rtol=error, atol=error)
        print("same:", piece.__name__)
    except Exception:
        traceback.print_exc()

for device in ("cpu", "cuda"):
    try:
        assembly_kernel[(1,)](torch.ones(4, device=device))
    except (RuntimeError, ValueError) as error:
        print("refused:", error)
