"""Memory along 200 recorded GCG steps, with the garbage collector off."""

import gc
import warnings

import psutil
import torch
from workload import QUESTION, SMOLLM, TARGET

import headwise as hw
from headwise import attacks, probes


def live_tensor_bytes() -> int:
    with warnings.catch_warnings(action="ignore"):
        tensors = [x for x in gc.get_objects() if isinstance(x, torch.Tensor)]
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


def main() -> None:
    lens, adv = hw.load(SMOLLM), probes.TargetLoss()
    prompt = lens.prompt(QUESTION, suffix=" !" * 20, target=TARGET)
    record = probes.Alignment(adv, probes.AttentionLoss(), controls=0)
    gc.collect()
    gc.disable()
    print("step  resident MB  live tensors MB")
    for step in attacks.gcg_steps(
        lens, prompt, adv, steps=200, width=16, record=record, progress=False
    ):
        if step.index % 25 == 0:
            resident = psutil.Process().memory_info().rss
            print(f"{step.index:4}  {resident / 1e6:11.0f}  {live_tensor_bytes() / 1e6:15.1f}")


if __name__ == "__main__":
    main()
