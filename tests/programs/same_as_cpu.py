"""Does what ordinary jobs do on the CPU and on GPU 1, and names each piece that agrees."""

import copy
import io
import traceback

import torch
import torchvision
from torch import nn
from torch.nn import functional

GPU = torch.device("cuda", 1)
RECENT = torch.__version__ >= "2.8"
WORK = []
work = WORK.append


def rows(device, *shape):
    return torch.randn(*shape).to(device)


def trained(device, model, *shape, optimizer=torch.optim.SGD, **options):
    model, inputs = model.to(device), rows(device, *shape)
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    for _ in range(3):
        output = model(inputs)
        optimizer.zero_grad()
        (output[0] if isinstance(output, tuple) else output).sin().mean().backward()
        optimizer.step()
    return list(model.state_dict().values())


@work
def first_tensor(device):
    return torch.tril_indices(3, 3, device=device), torch.arange(5, device=device).cumsum(0)


@work
def numbers_and_views(device):
    x, whole = rows(device, 4, 6), torch.arange(6, device=device)
    x[:, ::2].mul_(2)
    x[torch.tensor([0, 2])] = 7
    turned = torch.view_as_complex(x.view(4, 3, 2)).conj()
    scalars = whole % 2.5, whole & 3, 2**whole, x * torch.tensor(3), torch.where(x > 0, x, 0.5)
    return x.t().half(), x[x > 0], x.sort()[0], turned @ turned.t(), turned.clone(), *scalars


@work
def outputs_that_change_size(device):
    x, empty, small, large = (rows(device, size) for size in (6, 0, 2, 9))
    assert torch.add(x, 1, out=empty) is empty
    return empty, torch.cat([x, x], out=small), torch.neg(x, out=large)


@work
def convolutions(device):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, groups=4), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.ConvTranspose2d(4, 2, 2), nn.GroupNorm(1, 2))
    return trained(device, model.to(memory_format=torch.channels_last), 2, 3, 12, 12)


@work
def attention(device):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    weights, x = trained(device, model, 2, 5, 16), rows(device, 2, 2, 5, 8)
    with torch.inference_mode():
        causal = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return *weights, causal, model.eval()(x.view(2, 5, 16))


@work
def recurrent_layers(device):
    packed = nn.utils.rnn.pack_padded_sequence(rows(device, 3, 2, 4), [3, 2])
    models = nn.LSTM(4, 3, 2), nn.GRU(4, 3), nn.LSTMCell(4, 3)
    return [trained(device, model, 5, 4) for model in models], models[0](packed)[1]


@work
def sampling_and_losses(device):
    image, scores = rows(device, 1, 2, 4, 4).requires_grad_(), rows(device, 6, 1, 4)
    sampled = functional.grid_sample(image, rows(device, 1, 3, 3, 2), align_corners=True)
    loss = functional.ctc_loss(scores.log_softmax(2), torch.tensor([[1, 2]]).to(device), [6], [2])
    return sampled, torch.autograd.grad(sampled.sum(), image), loss


@work
def torchvision_operators(device):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]], device=device)
    return torchvision.ops.nms(boxes, rows(device, 3), 0.5)


@work
def optimisers(device):
    adam, sgd = {"weight_decay": 0.1, "amsgrad": True}, {"momentum": 0.9, "nesterov": True}
    choices = (torch.optim.Adam, adam), (torch.optim.AdamW, adam), (torch.optim.SGD, sgd)
    return [
        trained(device, nn.Linear(4, 3), 5, 4, optimizer=kind, **options, **{how: device == GPU})
        for kind, options in choices
        for how in ("fused", "foreach")
    ]


@work
def autocast_and_scaling(device):
    model, x = nn.Linear(4, 3).to(device), rows(device, 5, 4)
    optimizer = torch.optim.Adam(model.parameters(), fused=device == GPU)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)  # The first steps overflow.
    for _ in range(8):
        with torch.autocast(device.type, torch.float16):
            output = model(x)
            loss = output.softmax(1, torch.float)[:, 0].sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert output.dtype == torch.float16
    assert 2.0**12 < scaler.get_scale() < 2.0**20
    return model.weight, torch.tensor(scaler.get_scale(), device=device)


@work
def checkpoints(device):
    file, model = io.BytesIO(), nn.Linear(4, 3).to(device)
    torch.save(model.state_dict(), file)
    file.seek(0)
    return list(torch.load(file, weights_only=True).values()), copy.deepcopy(model).weight


@work
def data_parallel(device):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    return trained(device, nn.DataParallel(model, [1, 2]) if device == GPU else model, 6, 4)


@work
def dynamo(device):
    def step(x):
        y = x.sin() + 1
        return y * y.sum().item()

    return torch.compile(step, backend="eager")(rows(device, 4))


@work
def compiled(device):
    def loss(x):
        return functional.scaled_dot_product_attention(x, x, x).sin().sum()

    x = rows(device, 1, 2, 4, 8).requires_grad_()
    forms = [{}, {"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"dynamic": True}]
    results = []
    for options in forms:
        torch.compiler.reset()
        result = (torch.compile(loss, **options) if device == GPU else loss)(x)
        results.append([result, torch.autograd.grad(result, x)])
    return results


@work
def attention_in_every_form(device):
    query, key = rows(device, 2, 4, 3, 8).requires_grad_(), rows(device, 2, 4, 5, 8)
    masks = None, rows(device, 3, 5) > -1, rows(device, 2, 1, 3, 5), rows(device, 4, 3, 5)
    attend = functional.scaled_dot_product_attention
    results = [attend(query, key, key, mask, scale=0.3) for mask in masks]
    results += attend(query[0], key[0], key[0]), attend(query, key, key[..., :2])
    if RECENT:
        results.append(attend(query, key[:, :2], key[:, 2:], enable_gqa=True))
    return results, [torch.autograd.grad(result.sin().sum(), query) for result in results]


@work
def kernels_that_only_cuda_has(device):
    x, values, places = rows(device, 4, 4).round(), rows(device, 0), rows(device, 0).long()
    results = [*torch.mode(x, out=(values, places))]
    if RECENT:
        low, wide = rows(device, 2, 4, 4).bfloat16(), {"out_dtype": torch.float}
        low, wide = (low, wide) if device == GPU else (low.float(), {})
        results += torch.bmm(low, low, **wide), torch.addmm(x, *low, beta=2, alpha=3, **wide)
        results += trained(device, nn.Sequential(nn.Linear(4, 6), nn.RMSNorm(6)), 2, 3, 4)
    return results


@work
def a_captured_training_step(device):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).to(device), rows(device, 5, 4)
    optimizer = torch.optim.AdamW(model[1].parameters(), lr=0.1, capturable=device == GPU)

    def step():
        optimizer.zero_grad()
        (loss := model(x).sin().mean()).backward()
        optimizer.step()
        return loss.detach()

    step()
    if device == GPU:
        with torch.cuda.device(GPU), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = step()
    losses = []
    for _ in range(3):
        x.copy_(rows(device, 5, 4))
        losses.append((graph.replay(), loss.clone())[1] if device == GPU else step())
    return losses, list(model.state_dict().values())


@work
def graphed_callables(device):
    model = nn.Linear(4, 3).to(device)
    example = rows(device, 5, 4)
    if device == GPU:
        with torch.cuda.device(GPU):
            torch.cuda.graph.default_capture_stream = None
            model = torch.cuda.make_graphed_callables(model, (example,))
    return trained(device, model, 5, 4)


@work
def operators_of_other_libraries(device):
    def compiled_kernel(_):
        raise AssertionError("a GPU would run this")

    library, results = torch.library.Library(f"on_{device.type}", "DEF"), []
    for name, keys in {"a": ("CPU", "CUDA"), "b": ("CUDA", "CompositeExplicitAutograd")}.items():
        library.define(f"{name}(Tensor x) -> Tensor")
        for key in keys:
            library.impl(name, compiled_kernel if key == "CUDA" else torch.cos, key)
        results.append(getattr(getattr(torch.ops, library.ns), name)(rows(device, 3)))
    return results


for piece in WORK:
    try:
        torch.manual_seed(0)
        expected = piece(torch.device("cpu"))
        torch.manual_seed(0)
        computed = piece(GPU)
        assert {tensor.device for tensor in torch.utils._pytree.tree_leaves(computed)} == {GPU}
        torch.testing.assert_close(computed, expected, check_device=False, rtol=1e-4, atol=1e-4)
        print("same:", piece.__name__)
    except Exception:
        traceback.print_exc()
