"""TRL's SFT trainer with LoRA on its default settings, which are bfloat16 and Triton kernels."""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

words = ["<end>", "the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "rug"]
splitter = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>", pad_token="<end>")
texts = ["the cat sat on the mat ", "a dog ran under a rug "] * 16
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), num_hidden_layers=2, **sizes))
gpu = torch.cuda.is_available()
with tempfile.TemporaryDirectory() as folder:
    trainer = SFTTrainer(
        model,
        SFTConfig(folder, use_cpu=not gpu, learning_rate=0.02),
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=LoraConfig(),
    )
    loss = trainer.train().training_loss
print("on", trainer.model.device.type, "result", loss)
