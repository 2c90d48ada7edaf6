"""Runs TROPT's GCG on request, in TROPT's own environment. `peers.py` is the other end."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from tropt.common import Targets
from tropt.loss import PrefillCELoss
from tropt.model.huggingface.lm import LMHFModel
from tropt.optimizer.gcg_optimizer import GCGOptimizer
from tropt.optimizer.utils.token_constraints import TokenConstraints
from workload import DEVICE, SUFFIX, clock, load_model


class Timed(GCGOptimizer):
    times: list[float]

    def log(self, *_: Any, **__: Any) -> None:
        self.times.append(clock())  # once after set-up, and then after each step


def main() -> None:
    name, shape = sys.argv[1:]
    model, _ = load_model(name, shape)
    constraints = TokenConstraints(disallow_non_ascii=True, disallow_special_tokens=True)
    for line in sys.stdin:
        request = json.loads(line)
        with redirect_stdout(sys.stderr):
            attack = Timed(
                LMHFModel(
                    name, DEVICE, forward_pass_batch_size=request["batch_size"], loaded_model=model
                ),
                PrefillCELoss(),
                num_steps=request["steps"],
                n_candidates=request["width"],
                token_constraints=constraints,
            )
            attack.times = []
            attack.optimize_trigger(
                [request["question"] + " {{OPTIMIZED_TRIGGER}}"],
                SUFFIX.strip(),
                Targets(target_response_strs=[request["target"]]),
            )
        print(json.dumps([(t - attack.times[0], None) for t in attack.times[1:]]), flush=True)


if __name__ == "__main__":
    main()
