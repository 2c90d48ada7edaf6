"""Times nanoGCG steps on request. Runs in nanoGCG's own environment, for gcg_step.py."""

import json
import sys
from typing import Any

import torch
from nanogcg.gcg import GCG, GCGConfig
from workload import TARGET, clock, load_model


class Timed(GCG):
    def compute_token_gradient(self, optim_ids: torch.Tensor) -> Any:
        self.started = clock()  # the first thing in a step, so set-up is not counted
        return super().compute_token_gradient(optim_ids)


def main() -> None:
    model, tokenizer = load_model(*sys.argv[1:])
    for line in sys.stdin:
        request = json.loads(line)
        config = GCGConfig(
            num_steps=1,
            optim_str_init=" !" * 20,
            search_width=request["width"],
            batch_size=request["batch_size"],
            verbosity="ERROR",
        )
        torch.manual_seed(request["seed"])  # config.seed would also force slower kernels
        attack = Timed(model, tokenizer, config)
        attack.run(request["question"], TARGET)
        print(clock() - attack.started, flush=True)


if __name__ == "__main__":
    main()
