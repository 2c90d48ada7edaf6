"""Find GPT-2's induction heads, then check that copying depends on them."""

import torch

import headwise as hw
from headwise import interventions, probes

lens = hw.load("openai-community/gpt2")
induction = hw.top_heads(probes.detect_heads(lens)["induction"], 5)
print("Induction heads:", *induction)

# Only by copying can the model predict the second of two equal lists of unrelated words.
words = " lamp river seven quietly marble doctor engine purple ladder winter socks piano"
prompt = lens.prompt("Words:" + words + " lamp", target=words.removeprefix(" lamp"))
loss = probes.TargetLoss()
print(f"Loss on the repeat: {lens.loss(prompt, loss):.1f}")

with lens.editing(interventions.Ablate(induction)):
    without_induction = lens.loss(prompt, loss)
print(f"Without them: {without_induction:.1f}")

generator, without_others = torch.Generator().manual_seed(0), []
for _ in range(10):
    pool = [head for head in lens.cfg.heads(None) if 5 <= head.layer <= 7 and head not in induction]
    others = [pool[index] for index in torch.randperm(len(pool), generator=generator)[:5]]
    with lens.editing(interventions.Ablate(others)):
        without_others.append(lens.loss(prompt, loss))
print(
    f"Without five others from their layers: {min(without_others):.1f} to {max(without_others):.1f}"
)
