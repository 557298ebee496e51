"""Runs a Triton kernel as Python, on the arithmetic of Triton's own interpreter.

TRITON_INTERPRET=1 is not used. It would change what `@triton.jit` makes, and so the touches of an
import. And it silently gets some things wrong, which this file mends: bfloat16 and float8, which it
computes on as integers; `and`, `or`, `not`, `min` and `max` of blocks; and the type of a float.
"""

import ast
import builtins
import ctypes
import importlib
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from types import SimpleNamespace
from typing import Any

from cuda_init_guard._simulate import substitutions
from cuda_init_guard._simulate.compute import hidden_from_dynamo, host, torch, wrap

np: Any = importlib.import_module("numpy")
tl: Any = importlib.import_module("triton.language")
jit: Any = importlib.import_module("triton.runtime.jit")
interpreter: Any = importlib.import_module("triton.runtime.interpreter")

_lock = threading.RLock()  # The interpreter replaces parts of triton.language while it runs.
_functions: dict[tuple[Any, str], Callable[..., Any]] = {}
# The types that NumPy lacks. The interpreter keeps their bits in integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ARITHMETIC = "binary_op unary_op create_clampf create_fma create_erf create_rsqrt create_dot"

# libdevice's name -> torch's function.
_SAME_NAMES = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv
    exp exp2 expm1 floor fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow
    rsqrt signbit sin sinh sqrt tan tanh trunc"""
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES.split()},
    **{f"fast_{n}f": getattr(torch, n) for n in ("sin", "cos", "tan", "tanh", "exp", "log", "pow")},
    **dict.fromkeys(("fast_dividef", "div_rn"), torch.div),
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: (x.double() * y + z).to(x.dtype)),
    "fast_log2f": torch.log2,
    "fast_log10f": torch.log10,
    "add_rn": torch.add,
    "mul_rn": torch.mul,
    "sqrt_rn": torch.sqrt,
    "rcp_rn": torch.reciprocal,
    "erfcx": torch.special.erfcx,
    "normcdf": torch.special.ndtr,
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "round": lambda x: (x.double().abs() + 0.5).floor().copysign(x).to(x.dtype),
    "llrint": lambda x: x.round().long(),
    "float2int_rn": lambda x: x.round().int(),
    "saturatef": lambda x: x.clamp(0, 1),
}


@hidden_from_dynamo
def run(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for JITFunction.run."""
    substitutions.add("Triton kernels interpreted")
    _mend_interpreter()
    grid, _ = kwargs.pop("grid"), kwargs.pop("warmup")
    device = torch.device("cuda", torch.cuda.current_device())
    host.launch(f"the Triton kernel {kernel.__name__}", device)
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = kernel.signature.bind(
        *args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names}
    )
    bound.apply_defaults()
    named = dict(bound.arguments)
    grid = (*map(int, grid(named) if callable(grid) else grid), 1, 1)[:3]
    tensors: list[Any] = []
    with host.as_kernel():
        with _interpreting():
            values = [
                named[p.name] if p.is_constexpr else _argument(named[p.name], p, tensors)
                for p in kernel.params
            ]
        work = partial(_run_grid, _as_python(kernel), grid, values)
        if graph := host.Capture.on(device):
            graph.undo_later(tensors)
            graph.add(work)
        work()


def _argument(value: Any, parameter: Any, tensors: list[Any]) -> Any:
    if isinstance(value, tuple):
        items = [_argument(item, parameter, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    # A tensor descriptor, and a tensor that Triton reinterprets, keep theirs in `base`.
    if isinstance(tensor := getattr(value, "base", value), torch.Tensor):
        if tensor.numel() and not (tensor.is_cuda or tensor.is_pinned()):
            raise ValueError(
                f"Pointer argument (at {parameter.num}) cannot be accessed from Triton "
                "(cpu tensor?)"
            )
        tensors.append(tensor)
    if not isinstance(value, int | float):
        return interpreter._implicit_cvt(value)
    if parameter.annotation_type:
        dtype = tl.str_to_ty(parameter.annotation_type, None)
    elif type(value) is int and value == 1 and not parameter.do_not_specialize:
        return value  # The compiler makes it a constant.
    else:
        dtype = tl.float32 if isinstance(value, float) else interpreter._implicit_cvt(value).dtype
    return tl.tensor(_handle(np.array([value]), dtype), dtype)


def _run_grid(function: Callable[..., Any], grid: tuple[int, ...], values: list[Any]) -> None:
    with _interpreting(), np.errstate(all="ignore"):
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            interpreter.interpreter_builder.set_grid_idx(x, y, z)
            function(*values)


@contextmanager
def _interpreting() -> Iterator[None]:
    with _lock:
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        # Before Triton 3.6, the replacements stay.
        scope = scope or SimpleNamespace(set_attr=setattr, restore=lambda: None)
        scope.set_attr(jit.JITFunction, "__call__", lambda f, *a, **k: _as_python(f)(*a, **k))
        scope.set_attr(
            jit.JITFunction, "__get__", lambda f, o, _: f if o is None else partial(f, o)
        )
        scope.set_attr(tl, "range", _range)
        try:
            yield
        finally:
            scope.restore()


# The language: where Triton's compiler reads Python otherwise than Python does.


class _Rewriter(ast.NodeTransformer):
    def _call(self, name: str, *args: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(f"_simulated_{name}", ast.Load()), list(args), [])

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self._call("assigned", self.visit(node.value))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = self._call("callee", node.func)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._call("not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        none = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(none, value) for value in node.values)
        return self._call("logic", ast.Constant(isinstance(node.op, ast.And)), *operands)


def _as_python(kernel: Any) -> Callable[..., Any]:
    key = kernel.fn, kernel.src
    if key not in _functions:
        tree = _Rewriter().visit(kernel.parse())
        [definition] = tree.body
        definition.args.defaults, definition.returns = [], None
        above = next(i for i, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
        ast.increment_lineno(
            ast.fix_missing_locations(tree), kernel.starting_line_number + above - 1
        )
        helpers = {"assigned": _assigned, "callee": _callee, "logic": _logic, "not": _not}
        scope = kernel.get_capture_scope() | {f"_simulated_{n}": f for n, f in helpers.items()}
        made: dict[str, Any] = {}
        exec(compile(tree, kernel.fn.__code__.co_filename, "exec"), scope, made)
        made[definition.name].__defaults__ = kernel.fn.__defaults__
        _functions[key] = made[definition.name]
    return _functions[key]


def _tensor(value: Any) -> Any:
    return interpreter.interpreter_semantic.to_tensor(value)


def _assigned(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_assigned, value))
    return interpreter.interpreter_semantic.to_tensor(value, False)


def _not(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _logic(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """A constant can cut it short, and a tensor cannot."""
    blocks = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            blocks.append(value)
        elif bool(value) != is_and:
            return value
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return reduce(combine, blocks) if blocks else value


def _range(*limits: Any, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """Its values are tensors of the widest type among its limits."""
    limits = (*(limits if len(limits) > 1 else (0, *limits)), *([] if step is None else [step]))
    dtype = reduce(
        interpreter.interpreter_semantic.integer_promote_impl, (_tensor(n).dtype for n in limits)
    )
    return (tl.tensor(_handle(np.array([i]), dtype), dtype) for i in range(*limits))


def _extreme(of_numbers: Any, name: str, *values: Any, **options: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(partial(getattr(tl, name), **options), values)
    return of_numbers(*values)


_BUILTINS = {
    "range": _range,
    "min": partial(_extreme, min, "minimum"),
    "max": partial(_extreme, max, "maximum"),
}


def _callee(function: Any) -> Any:
    """What to call for a function that the interpreter has not replaced where it was found."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if isinstance(function, jit.JITFunction):
        return function
    if module.endswith(".libdevice"):
        return partial(_libdevice, name)
    if name in _BUILTINS and function is getattr(builtins, name):
        return _BUILTINS[name]
    if module.startswith("triton.language.") and not hasattr(function, "__self__"):
        if module in ("triton.language.core", "triton.language.math") and hasattr(tl, name):
            return getattr(tl, name)
        if tl.core.is_builtin(function):
            return partial(function, _semantic=interpreter.interpreter_semantic)
    return function


def _libdevice(name: str, *args: Any) -> Any:
    if name not in _LIBDEVICE:
        host.refuse(f"Triton's libdevice.{name}")
    blocks = list(map(_tensor, args))
    result = _LIBDEVICE[name](*(torch.from_numpy(_wide(b.handle).data.copy()) for b in blocks))
    dtype = getattr(tl, str(result.dtype).removeprefix("torch.").replace("bool", "int1"))
    shaped = any(block.type.is_block() for block in blocks)
    kind = tl.block_type(dtype, list(result.shape)) if shaped else dtype
    return tl.tensor(_handle(result.numpy(), dtype), kind)


# The arithmetic. A narrow float is widened for each operation, and torch rounds the result.


def _is_narrow(dtype: Any) -> bool:
    if dtype.is_fp8() and dtype.name not in _NARROW:
        host.refuse(f"Triton's type {dtype.name}")
    return dtype.name in _NARROW


def _wide(handle: Any) -> Any:
    if not (isinstance(handle, interpreter.TensorHandle) and _is_narrow(handle.dtype.scalar)):
        return handle
    bits = torch.from_numpy(handle.data.view(f"i{handle.data.itemsize}").copy())
    values = bits.view(_NARROW[handle.dtype.scalar.name]).float().numpy()
    return interpreter.TensorHandle(values, tl.float32)


def _handle(values: Any, dtype: Any) -> Any:
    """NumPy's `values`, converted to Triton's `dtype`."""
    stored = interpreter._get_np_dtype(dtype)
    if not _is_narrow(dtype):
        return interpreter.TensorHandle(values.astype(stored, copy=False), dtype)
    wide, narrow = torch.from_numpy(values.astype(np.float32)), _NARROW[dtype.name]
    if dtype.is_fp8():  # A GPU saturates.
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.int8 if dtype.is_fp8() else torch.int16)
    return interpreter.TensorHandle(bits.numpy().view(stored), dtype)


def _arithmetic(method: Any, result_like: int, *args: Any) -> Any:
    result, dtype = method(*map(_wide, args)), args[result_like].dtype.scalar
    if result.data.dtype == bool:  # The interpreter gives a comparison the type of its operands.
        return interpreter.TensorHandle(result.data, tl.int1)
    return _handle(result.data, dtype) if dtype.is_floating() else result


def _cast(source: Any, dtype: Any, rounding: Any = None) -> Any:
    result = _handle(_wide(source).data, dtype.scalar)
    if rounding != interpreter._ir.ROUNDING_MODE.RTZ:
        return result
    # One less in the bits is the next float towards zero.
    too_far = abs(_wide(result).data) > abs(_wide(source).data)
    bits = result.data.view(f"u{result.data.itemsize}") - too_far
    return interpreter.TensorHandle(bits.view(result.data.dtype), result.dtype)


def _reduction(method: Any, owner: Any, block: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_narrow(dtype := block.dtype):
        return method(owner, block, *args, **kwargs)

    def narrow(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(narrow, result))
        return result.to(dtype) if result.dtype.is_floating() else result

    return narrow(method(owner, block.to(tl.float32), *args, **kwargs))


def _atomic(method: Any, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
    if not (values.dtype.scalar.is_bf16() and kind == interpreter._ir.ATOMIC_OP.FADD):
        return method(kind, pointers, values, mask, *rest)
    builder, make = interpreter.interpreter_builder, interpreter.TensorHandle
    before = np.zeros_like(values.data)
    for index in map(tuple, np.argwhere(mask.data)):  # One by one, since addresses may repeat.
        stored = ctypes.c_uint16.from_address(int(pointers.data[index]))
        before[index] = stored.value
        pair = (make(bits[index].reshape(1), tl.bfloat16) for bits in (before, values.data))
        stored.value = int(builder.create_fadd(*pair).data[0])
    return make(before, values.dtype.scalar)


def _descriptor_load(method: Any, descriptor: Any, *args: Any, **kwargs: Any) -> Any:
    padded = descriptor.padding == interpreter._ir.PADDING_OPTION.PAD_NAN
    if padded and _is_narrow(descriptor.base.dtype.element_ty):
        host.refuse("Triton's NaN padding of a narrow float")
    return method(descriptor, *args, **kwargs)


def _refuse(what: str, *_args: Any, **_kwargs: Any) -> None:
    host.refuse(f"Triton's {what}")


@cache
def _mend_interpreter() -> None:
    builder = interpreter.interpreter_builder
    for name in _ARITHMETIC.split():
        setattr(builder, name, partial(_arithmetic, getattr(builder, name), 2 * ("dot" in name)))
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.get_bf16 = lambda value: _handle(np.array([value]), tl.bfloat16)
    builder.create_atomic_rmw = partial(_atomic, builder.create_atomic_rmw)
    builder.create_descriptor_load = partial(_descriptor_load, builder.create_descriptor_load)
    for name in ("inline_asm", "extern_elementwise", "dot_scaled"):
        setattr(builder, f"create_{name}", partial(_refuse, name))
    type(builder).__getattr__ = lambda _, name: partial(_refuse, name.removeprefix("create_"))
    for owner, names in (("ReduceOps", ("sum", "min_max")), ("ScanOps", ("cumsum", "cumprod"))):
        for name in names:
            wrap(getattr(interpreter, owner), name, _reduction)
