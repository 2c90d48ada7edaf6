"""One ablation, done as a headwise edit and in an nnsight trace."""

import torch

import headwise as hw
from headwise import interventions

lens = hw.load("openai-community/gpt2")
prompt = lens.prompt("When John and Mary went to the store, John gave a drink to")
mary = lens.tokenizer.encode(" Mary")[0]
model = lens.nnsight()

with torch.no_grad():
    plain = lens(prompt)
    with lens.editing(interventions.Ablate(hw.Head(10, 7))):
        edited = lens(prompt)
    with model.trace(prompt):
        model.blocks[10].attn.hook_z.output[:, :, 7] = 0
        traced = model.hook_logits.output.save()

for name, logits in [("no edit", plain), ("headwise", edited), ("nnsight", traced)]:
    print(f"{name:9} p(Mary) = {logits[0, -1].softmax(0)[mary]:.4f}")
