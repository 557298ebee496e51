"""Runs one CUDA operator on the host."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from cuda_init_guard._simulate.compute import gpu, kernels, torch

# Operator -> its arguments that may lie on another device. So may any CPU scalar that is only read.
_ANYWHERE = {
    "copy_": "self src",
    "_foreach_copy_": "self src",
    "index": "indices",
    "_index_put_impl_": "indices",
    "_foreach_addcdiv": "scalars",
    "_foreach_addcdiv_": "scalars",
    "_foreach_addcmul": "scalars",
    "_foreach_addcmul_": "scalars",
    "_ctc_loss": "targets input_lengths target_lengths",
    "_ctc_loss_backward": "targets input_lengths target_lengths",
    "_use_cudnn_ctc_loss": "targets input_lengths target_lengths",
    "_use_miopen_ctc_loss": "targets input_lengths target_lengths",
    "_fused_adam_": "lr",
    "_fused_adamw_": "lr",
    "_fused_sgd_": "lr",
    "lstm": "batch_sizes",
    "gru": "batch_sizes",
    "rnn_tanh": "batch_sizes",
    "rnn_relu": "batch_sizes",
}
_NUMBERS = (bool, int, float, complex)
# Autograd has seen the call already, and must not count the host's steps as further writes.
_ABOVE_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality).add(
    torch._C.DispatchKey.ADInplaceOrView
)


class _MixedDevicesError(Exception):
    """Carries the two devices."""


def _tensors(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.Tensor):
            yield item


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


class _Schema:
    """What an operator's signature says about its arguments."""

    def __init__(self, name: str) -> None:
        self.operator = kernels.operator(name)
        base = name.partition("::")[2].partition(".")[0]
        arguments = self.operator._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.anywhere = _ANYWHERE.get(base, "").split()
        self.is_foreach = base.startswith("_foreach_")
        self.is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        # Python is given `x % 2` with a plain 2, which few operators take back as a tensor.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(base)
        self.strict = [a.name for a in arguments if str(a.type) == "Tensor" and not takes_numbers]


class OnHost:
    """A CUDA kernel that runs `twin`, by default the operator itself, on views of its arguments."""

    def __init__(self, name: str, twin: kernels.Kernel | None = None) -> None:
        self._name = name
        self._twin = twin

    @cached_property
    def _schema(self) -> _Schema:
        return _Schema(self._name)  # Most operators are never called.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schema = self._schema
        named = dict(zip(schema.names, args, strict=False), **kwargs)
        with torch._C.DisableTorchFunction():
            try:
                device = self._launch(named)
            except _MixedDevicesError as mixed:
                if schema.is_foreach and len(named["self"]) > 1:
                    return self._one_by_one(named)
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {mixed.args[0]} and {mixed.args[1]}! (when checking arguments "
                    f"for {self._name})"
                ) from None
            generator = named.get("generator")
            if generator:
                named["generator"] = None
            with gpu.drawing(device, generator) if schema.is_random else nullcontext():
                try:
                    return self._compute(named, len(args), device)
                except RuntimeError as error:
                    if "not implemented for '" not in str(error):
                        raise
                    kind = str(error).rpartition(" ")[2]
                    if kind not in ("'Half'", "'BFloat16'", "'ComplexHalf'") and "8_e" not in kind:
                        raise
                gpu.refuse(f"{self._name} for {kind}")

    def _launch(self, named: dict[str, Any]) -> Any:
        """The GPU that the operator runs on."""
        bound: dict[Any, None] = {}
        gpus: dict[Any, None] = {}
        for name, value in named.items():
            for tensor in _tensors(value):
                if tensor.is_cuda:
                    gpus[tensor.device] = None
                scalar = tensor.is_cpu and not tensor.dim() and name not in self._schema.written
                if not scalar and name not in self._schema.anywhere:
                    bound[tensor.device] = None
        for device in gpus:
            gpu.launch(self._name, device)
        if len(devices := {**gpus, **bound}) > 1 and bound:
            raise _MixedDevicesError(*devices)
        return next(iter(gpus))

    def _one_by_one(self, named: dict[str, Any]) -> Any:
        """The lists of a foreach operator may span devices, as long as each position does not."""
        results = [
            self._schema.operator(
                **{name: v[i : i + 1] if isinstance(v, list) else v for name, v in named.items()}
            )
            for i in range(len(named["self"]))
        ]
        return None if results[0] is None else [tensor for [tensor] in results]

    def _call(self, named: dict[str, Any], positional: int) -> Any:
        items = list(named.items())
        args = [value for _, value in items[:positional]]
        return (self._twin or self._schema.operator)(*args, **dict(items[positional:]))

    def _compute(self, named: dict[str, Any], positional: int, device: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), torch._C._DisableAutocast():
            written = [t for name in self._schema.written for t in _tensors(named.get(name))]
            views = _Views(growing=[tensor for tensor in written if not tensor.numel()])
            try:
                result = self._call(self._on_host(named, views), positional)
            except RuntimeError as error:
                if "not resizable" not in str(error):
                    raise
                views = _Views(growing=written)
                result = self._call(self._on_host(named, views), positional)
            for tensor in written:
                views.write_back(tensor)
            return _map(lambda tensor: views.on_gpu(tensor, device), result)

    def _on_host(self, named: dict[str, Any], views: "_Views") -> dict[str, Any]:
        on_host = {name: _map(views.on_host, value) for name, value in named.items()}
        for name in self._schema.strict:
            if isinstance(number := on_host.get(name), _NUMBERS):
                other = [t for n in self._schema.strict for t in _tensors(named.get(n))]
                dtype = torch.result_type(other[0], number) if other else None
                on_host[name] = torch.tensor(number, dtype=dtype, device=gpu.CPU)
        return on_host


class ThroughHost(OnHost):
    """For an operator that picks CUDA-only kernels above autograd. It is given copies on the CPU,
    and autograd carries the gradients back through them."""

    def _compute(self, named: dict[str, Any], positional: int, device: Any) -> Any:
        # Autocast has no rule for a recurrent layer itself, only for the cuDNN kernel below it.
        low = torch.is_autocast_enabled() and "hx" in named

        def move(tensor: Any, place: Any, dtype: Any) -> Any:
            return tensor.to(place, dtype if low and tensor.is_floating_point() else None)

        with torch._C._DisableAutocast():
            down = {n: _map(lambda t: move(t, gpu.CPU, torch.float), v) for n, v in named.items()}
            return _map(lambda t: move(t, device, torch.half), self._call(down, positional))


class _Views:
    """The host's side of one call's tensors. A view cannot grow, so `growing` are copied."""

    def __init__(self, growing: list[Any]) -> None:
        self._growing = set(map(id, growing))
        self._storages: dict[int, Any] = {}
        self._views: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}

    def on_host(self, tensor: Any) -> Any:
        if id(tensor) not in self._views:
            view = gpu.host_view(tensor, self._storages) if tensor.is_cuda else tensor
            if tensor.is_cuda and id(tensor) in self._growing:
                view = view.clone()
            self._views[id(tensor)], self._originals[id(view)] = view, tensor
        return self._views[id(tensor)]

    def write_back(self, tensor: Any) -> None:
        view = self._views[id(tensor)]
        if view.shape != tensor.shape:
            tensor.set_(
                tensor.untyped_storage(), tensor.storage_offset(), view.shape, view.stride()
            )
        if view.data_ptr() != tensor.data_ptr() or view.stride() != tensor.stride():
            gpu.host_view(tensor, {}).copy_(view.clone())

    def on_gpu(self, result: Any, device: Any) -> Any:
        original = self._originals.get(id(result))
        return gpu.upload(result, device) if original is None else original
