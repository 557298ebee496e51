import os
import tempfile

os.environ["CUDA_VISIBLE_DEVICES"] = "0"


def main():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, **no_dropout))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 12))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=3, per_device_train_batch_size=8, report_to=[]
        )
        loss = Trainer(model, arguments, train_dataset=data).train().training_loss
    print("on", model.device.type, "result", loss)


main()
