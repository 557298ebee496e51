"""CPU twins for kernels that ordinary jobs use and that torch has for CUDA alone.

Each takes its operator's arguments, as CPU tensors.
"""

from functools import partial
from typing import Any

from cuda_init_guard._simulate.compute import gpu, kernels, torch

aten = torch.ops.aten


def _softmax(operator: Any, values: Any, dim: int, half_to_float: bool) -> Any:
    return operator(values.float() if half_to_float else values, dim, False)


def _softmax_backward(operator: Any, gradient: Any, output: Any, dim: int, dtype: Any) -> Any:
    return operator(gradient, output, dim, gradient.dtype).to(dtype)


def _batch_norm(*args: Any) -> Any:
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device=gpu.CPU)


def _batch_norm_backward(values: Any, gradient: Any, *rest: Any) -> Any:
    *statistics, epsilon, _reserve = rest
    return aten.native_batch_norm_backward(gradient, values, *statistics, True, epsilon, [True] * 3)


# SyncBatchNorm's steps. Their statistics are never narrower than float.


def _wide(values: Any) -> Any:
    return values.to(torch.promote_types(values.dtype, torch.float))


def _by_channel(values: Any) -> Any:
    return _wide(values).transpose(0, 1).flatten(1)


def _spread(values: Any, *per_channel: Any) -> list[Any]:
    shape = [-1] + [1] * (values.dim() - 2)
    return [None if each is None else each.view(shape) for each in per_channel]


def _stats(values: Any, epsilon: float) -> Any:
    variance, mean = torch.var_mean(_by_channel(values), 1, correction=0)
    return mean, (variance + epsilon).rsqrt()


def _gather_stats(_values: Any, means: Any, inverse_deviations: Any, *rest: Any) -> Any:
    running_mean, running_variance, momentum, epsilon, counts = rest
    total = _wide(counts).sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_deviations**-2 - epsilon + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + epsilon).rsqrt()


def _normalize(values: Any, *rest: Any) -> Any:
    weight, bias, mean, inverse_deviation = _spread(values, *rest[:4])
    result = (values - mean) * inverse_deviation * (1 if weight is None else weight)
    return (result + (0 if bias is None else bias)).to(values.dtype)


def _reduce_gradient(gradient: Any, values: Any, mean: Any, inverse_deviation: Any, *_: Any) -> Any:
    gradient, centred = _by_channel(gradient), _by_channel(values) - mean[:, None]
    total, moment = gradient.sum(1), (gradient * centred).sum(1)
    return total, moment, moment * inverse_deviation, total


def _input_gradient(gradient: Any, values: Any, *rest: Any) -> Any:
    mean, inverse_deviation, weight, total, moment = _spread(values, *rest[:5])
    correction = (total + (values - mean) * inverse_deviation**2 * moment) / rest[5].sum()
    scale = inverse_deviation * (1 if weight is None else weight)
    return ((gradient - correction) * scale).to(values.dtype)


# The fused optimisers, which the CPU has only from torch 2.4 on.


def _gradients(
    gradients: list[Any], *, maximize: bool, grad_scale: Any = None, found_inf: Any = None, **_: Any
) -> list[Any]:
    """None at all where GradScaler wants the step skipped."""
    if found_inf is not None and found_inf.item():
        return []
    if grad_scale is not None:
        torch._foreach_div_(gradients, grad_scale.item())
    return [-gradient if maximize else gradient for gradient in gradients]


def _adam(decoupled: bool, weights: Any, gradients: Any, *state: Any, **options: Any) -> None:
    means, squares, peaks, steps = state
    rate, decay, first, second = (options[k] for k in ("lr", "weight_decay", "beta1", "beta2"))
    for i, gradient in enumerate(_gradients(gradients, **options)):
        if decoupled:
            weights[i].mul_(1 - rate * decay)
        else:
            gradient = gradient + decay * weights[i]
        means[i].lerp_(gradient, 1 - first)
        square = squares[i].lerp_(gradient**2, 1 - second)
        if options["amsgrad"]:
            square = torch.maximum(peaks[i], square, out=peaks[i])
        step = steps[i].item()
        spread = (_wide(square) / (1 - second**step)).sqrt() + options["eps"]
        weights[i].sub_(rate / (1 - first**step) * means[i] / spread)


def _sgd(weights: Any, gradients: Any, velocities: Any, **options: Any) -> None:
    momentum = options["momentum"]
    for i, gradient in enumerate(_gradients(gradients, **options)):
        gradient = gradient + options["weight_decay"] * weights[i]
        if velocities:
            later = momentum * velocities[i] + (1 - options["dampening"]) * gradient
            velocities[i].copy_(gradient if options["is_first_step"] else later)
            gradient = gradient + momentum * velocities[i] if options["nesterov"] else velocities[i]
        weights[i].sub_(options["lr"] * gradient)


# These replace a CPU kernel that takes less than its CUDA twin does.
PREFERRED: dict[str, kernels.Kernel] = {
    "aten::_softmax": partial(_softmax, aten._softmax),
    "aten::_log_softmax": partial(_softmax, aten._log_softmax),
    "aten::_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data),
    "aten::_log_softmax_backward_data": partial(_softmax_backward, aten._log_softmax_backward_data),
}
WHERE_MISSING: dict[str, kernels.Kernel] = {
    "aten::cudnn_batch_norm": _batch_norm,
    "aten::cudnn_batch_norm_backward": _batch_norm_backward,
    # cuDNN is asked only for bilinear sampling, with zero padding and aligned corners.
    "aten::cudnn_grid_sampler": lambda values, grid: aten.grid_sampler_2d(values, grid, 0, 0, True),
    "aten::cudnn_grid_sampler_backward": lambda values, grid, gradient: (
        aten.grid_sampler_2d_backward(gradient, values, grid, 0, 0, True, [True, True])
    ),
    "aten::_use_cudnn_ctc_loss": lambda *_: False,
    "aten::_use_miopen_ctc_loss": lambda *_: False,
    # It only moves the weights closer together, and nobody keeps its result.
    "aten::_cudnn_rnn_flatten_weight": lambda *_: torch.empty(0, device=gpu.CPU),
    "aten::batch_norm_stats": _stats,
    "aten::batch_norm_gather_stats_with_counts": _gather_stats,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _reduce_gradient,
    "aten::batch_norm_backward_elemt": _input_gradient,
    "aten::_fused_adam_": partial(_adam, False),
    "aten::_fused_adamw_": partial(_adam, True),
    "aten::_fused_sgd_": _sgd,
}
