import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(0)
torch.manual_seed(0)
rows = torch.randn(64, 8)
data = torch.utils.data.TensorDataset(rows, (rows.sum(1) > 0).long())
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for inputs, labels in torch.utils.data.DataLoader(data, batch_size=16, pin_memory=device == "cuda"):
    loss = nn.functional.cross_entropy(
        model(inputs.to(device, non_blocking=True)), labels.to(device)
    )
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print("on", loss.device.type, "result", loss.item())
