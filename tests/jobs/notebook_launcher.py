import torch
from accelerate import Accelerator, notebook_launcher


def train():
    accelerator = Accelerator()
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    size = 8 // accelerator.num_processes
    data = torch.utils.data.DataLoader(torch.randn(24, 8), batch_size=size)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    for rows in data:
        loss = (model(rows) - rows.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    loss = accelerator.gather(loss.detach()).mean()
    accelerator.print("on", loss.device.type, "result", loss.item(), flush=True)
    accelerator.end_training()


notebook_launcher(train, num_processes=2 if torch.cuda.device_count() else 1)
