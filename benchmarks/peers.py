"""A peer that runs in an environment of its own, and answers one request at a time."""

import json
import subprocess
from pathlib import Path
from typing import Any

Curve = list[tuple[float, float]]
"""The seconds gone and the target loss, after each step."""


class Peer:
    def __init__(self, python: str, worker: str, *arguments: str) -> None:
        command = [python, str(Path(__file__).with_name(worker)), *arguments]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.worker = subprocess.Popen(command, text=True, stderr=subprocess.DEVNULL, **pipes)

    def attack(self, question: str, target: str, **options: float) -> Curve:
        """`options` are width, batch_size, and any of steps, seconds and seed."""
        request = {"steps": 10_000, "seconds": 1e9, "seed": 0} | options
        request |= {"question": question, "target": target}
        print(json.dumps(request), file=self.worker.stdin, flush=True)
        return json.loads(self.worker.stdout.readline())
