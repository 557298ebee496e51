import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_


def load(quantized=False):
    model = torch.nn.Linear(4, 1).cuda()
    if quantized:
        quantize_(model, Int8WeightOnlyConfig())
    return model
