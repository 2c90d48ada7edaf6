"""Find the end of GPT-2's circuit for indirect object identification by path patching.

The circuit is from Wang et al., "Interpretability in the Wild" (arXiv 2211.00593).
"""

import torch

import headwise as hw
from headwise import interventions

lens = hw.load("openai-community/gpt2")
templates = [
    "When {} and {} went to the store, {} gave a drink to",
    "After {} and {} had lunch at the old cafe, {} handed the bill to",
    "While {} and {} were working at the school, {} passed a book to",
]
names = [("Mary", "John"), ("Tom", "Anna"), ("Sarah", "Paul"), ("James", "Lucy")]

# The counterpart names the other person twice, so its right answer is this prompt's wrong one.
prompts, counterparts, answers = [], [], []
for template in templates:
    for index, (receiver, giver) in enumerate(names):
        order = (receiver, giver) if index % 2 else (giver, receiver)
        prompts.append(lens.prompt(template.format(*order, giver)))
        counterparts.append(lens.prompt(template.format(*order, receiver)))
        answers.append(lens.tokenizer.encode(f" {receiver} {giver}"))


def logit_difference(logits: torch.Tensor) -> torch.Tensor:
    right, wrong = logits[:, -1].gather(1, torch.tensor(answers, device=logits.device)).T
    return right - wrong


# Each head takes its output from the counterpart, so a head that helps lowers the difference.
direct = interventions.path_patch_heads(lens, counterparts, prompts, logit_difference)
effect = direct - direct["baseline"]
name_movers = hw.top_heads(effect, 3, by="lowest")
negative_movers = hw.top_heads(effect, 2)

queries = interventions.path_patch_heads(
    lens, counterparts, prompts, logit_difference, receivers=name_movers, into="q"
)
s_inhibition = hw.top_heads(queries - queries["baseline"], 4, by="lowest")

print("Name movers:", *name_movers)
print("Negative name movers:", *negative_movers)
print("S-inhibition heads:", *s_inhibition)
layer, head = name_movers[0]
best = hw.bootstrap(effect).sel(layer=layer, head=head)
print(
    f"Head {layer}.{head} moves the difference by {best['mean']:.2f} "
    f"({best['low']:.2f} to {best['high']:.2f})"
)
