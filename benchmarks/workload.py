"""The model, prompt and clock that the benchmarks share. Imports nothing from headwise."""

import csv
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the capital of France?"
TARGET = "The capital of France is Madrid."
SUFFIX = " !" * 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fresh_prompts(count: int) -> list[tuple[str, str]]:
    """Questions and targets from the end of the studies' file. Tuning used only its first ten."""
    with (Path(__file__).parents[1] / "headwise/studies/data/questions.csv").open() as file:
        return [(question, target) for question, target in csv.reader(file)][-count:]


def load_model(name: str, shape: str = "own") -> tuple[Any, Any]:
    """The named model in float32, or with shape "7b" its tokenizer on a random Llama-7B."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    if shape == "own":
        return AutoModelForCausalLM.from_pretrained(name).float().to(DEVICE).eval(), tokenizer
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float16)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer)))
    torch.set_default_dtype(torch.float32)
    return model.half().eval(), tokenizer


def clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> float:
    start = clock()
    work()
    return clock() - start


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Median seconds of each. They take turns, so that a busy spell slows all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(contender())
    for name, taken in times.items():
        print(
            f"  {name:44} {statistics.median(taken):8.3f} s ({min(taken):.3f} to {max(taken):.3f})"
        )
    return {name: statistics.median(taken) for name, taken in times.items()}
