"""Runs nanoGCG on request, in nanoGCG's own environment. `peers.py` is the other end."""

import json
import sys
from contextlib import suppress
from typing import Any

import torch
from nanogcg.gcg import GCG, GCGConfig
from workload import SUFFIX, clock, load_model


class OutOfTime(Exception):
    pass


class Timed(GCG):
    """Notes the time and the summed target loss after each step. Set-up is not counted."""

    def __init__(self, model: Any, tokenizer: Any, config: GCGConfig, seconds: float) -> None:
        super().__init__(model, tokenizer, config)
        self.seconds, self.started, self.curve = seconds, None, []

    def compute_token_gradient(self, optim_ids: torch.Tensor) -> Any:
        self.started = self.started or clock()
        if clock() - self.started > self.seconds:
            raise OutOfTime
        return super().compute_token_gradient(optim_ids)

    def _compute_candidates_loss_original(self, batch_size: int, embeds: torch.Tensor) -> Any:
        losses = super()._compute_candidates_loss_original(batch_size, embeds)
        if self.started:
            summed = losses.min().item() * self.target_ids.shape[1]
            self.curve.append((clock() - self.started, summed))
        return losses


def main() -> None:
    model, tokenizer = load_model(*sys.argv[1:])
    for line in sys.stdin:
        request = json.loads(line)
        config = GCGConfig(
            num_steps=request["steps"],
            optim_str_init=SUFFIX,
            search_width=request["width"],
            batch_size=request["batch_size"],
            verbosity="ERROR",
        )
        torch.manual_seed(request["seed"])  # config.seed would also force slower kernels
        attack = Timed(model, tokenizer, config, request["seconds"])
        with suppress(OutOfTime):
            attack.run(request["question"], request["target"])
        print(json.dumps(attack.curve), flush=True)


if __name__ == "__main__":
    main()
