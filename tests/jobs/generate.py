import torch
from transformers import LlamaConfig, LlamaForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)).to(device)
prompt = torch.tensor([[1, 5, 9]], device=device)
model.generate(prompt, max_new_tokens=4, do_sample=True, top_k=8, top_p=0.9)
tokens = model.generate(prompt, max_new_tokens=8, num_beams=2)
print("on", tokens.device.type, "result", (tokens.cumsum(1) * tokens).sum().item())
