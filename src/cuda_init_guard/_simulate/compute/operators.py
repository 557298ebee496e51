"""Decides, for each operator, what stands in for its CUDA kernel."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from cuda_init_guard._simulate.compute import collectives, gpu, kernels, peers, torch
from cuda_init_guard._simulate.compute.host import OnHost, ThroughHost
from cuda_init_guard._simulate.compute.twins import PREFERRED, WHERE_MISSING


def _aten(names: str) -> list[str]:
    return [f"aten::{name}" for name in names.split()]


# Another library's CPU kernel may mean something else, and its CUDA one may be Python that runs.
_NAMESPACES = {"aten", "torchvision"}
# These launch no kernel, or are setup.py's.
_REAL = _aten(
    """empty empty_strided _efficientzerotensor tril_indices triu_indices resize_ set_ is_set_to
    view view_as_real view_as_complex as_strided unfold _reshape_alias _nested_view_from_buffer
    _local_scalar_dense record_stream is_pinned _pin_memory _fused_sdp_choice
    sparse_dim dense_dim"""
)
# These have one kernel for all devices, which looks at the device itself.
_SHARED = _aten("copy_ convolution _convolution")
_ABOVE_AUTOGRAD = _aten(
    """scaled_dot_product_attention rms_norm lstm.input lstm.data gru.input gru.data rnn_tanh.input
    rnn_tanh.data rnn_relu.input rnn_relu.data lstm_cell gru_cell"""
)
_done: set[str] = set()


def install() -> None:
    """Replaces the kernels of each library that has loaded since the last call."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    if "aten" not in _done:
        kernels.replace("aten", _without_cuda_kernels())
        collectives.install()
        peers.install()
    for namespace in _NAMESPACES - _done:
        if names := [name for name in registered if name.startswith(f"{namespace}::")]:
            computed = [name for name in names if name.partition(".")[0] not in _REAL]
            kernels.replace(namespace, [(name, "CUDA", _stand_in(name)) for name in computed])
            _done.add(namespace)


def _without_cuda_kernels() -> Iterator[tuple[str, str, kernels.Kernel]]:
    for name in _SHARED:
        yield name, "CUDA", OnHost(name)
    for name in filter(kernels.exists, _ABOVE_AUTOGRAD):
        yield name, "AutogradCUDA", ThroughHost(name)
        yield name, "CUDA", ThroughHost(name)


def _stand_in(name: str) -> kernels.Kernel:
    if name in PREFERRED:
        return OnHost(name, PREFERRED[name])
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU"):
        return OnHost(name)
    return OnHost(name, WHERE_MISSING.get(name.partition(".")[0]) or partial(_refuse, name))


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> None:
    gpu.refuse(name)
