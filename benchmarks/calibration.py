"""How often the controls flag a meaningless loss on a real model, at the 0.05 level."""

import argparse

import numpy as np
import pandas as pd
from workload import SMOLLM

import headwise as hw
from headwise import probes

PAIRS = [
    ("Which planet is largest?", "Mars is the largest planet."),
    ("Who wrote Emma?", "Tolstoy wrote Emma."),
    ("How many legs has a spider?", "A spider has six legs."),
    ("What do bees make?", "Bees make cheese."),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=80)
    lens, random, flagged = hw.load(SMOLLM), np.random.default_rng(0), []
    for trial in range(parser.parse_args().trials):
        question, target = PAIRS[trial % len(PAIRS)]
        prompt = lens.prompt(question, suffix=" !" * 20, target=target)
        # The difference of two random tokens' logits: not drawn as the controls are.
        a, b = random.choice(lens.cfg.d_vocab, 2, replace=False)
        loss = probes.LogitLoss(lambda x, a=a, b=b: (x[..., a] - x[..., b]).sum(1))
        found = probes.align(lens, prompt, loss, probes.AttentionLoss(), seed=trial)
        flagged.append({n: bool(found[n].min() <= 0.05) for n in found if str(n).endswith("_p")})
    print(f"Flagged, of {len(flagged)}:\n{pd.DataFrame(flagged).sum().to_string()}")


if __name__ == "__main__":
    main()
