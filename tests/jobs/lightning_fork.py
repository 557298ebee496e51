import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, rows):
        return (self.layer(rows) - rows.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        if self.global_rank == 0:
            print("on", self.device.type, "result", self.layer.weight.sum().item(), flush=True)


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(devices=2, strategy="ddp_fork", max_epochs=2, **quiet)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=8))
