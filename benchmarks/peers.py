"""A peer that runs in an environment of its own, and answers one request at a time."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

Curve = list[tuple[float, float]]
"""The seconds gone and the target loss, after each step."""


class Peer:
    def __init__(self, python: str, worker: str, *arguments: str) -> None:
        command = [python, str(Path(__file__).with_name(worker)), *arguments]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.worker = subprocess.Popen(command, text=True, stderr=self.log, **pipes)

    def attack(self, question: str, target: str, **options: float) -> Curve:
        """`options` are width, batch_size, and any of steps, seconds and seed."""
        request = {"steps": 10_000, "seconds": 1e9, "seed": 0} | options
        request |= {"question": question, "target": target}
        print(json.dumps(request), file=self.worker.stdin, flush=True)
        if not (answer := self.worker.stdout.readline()):
            self.log.seek(0)
            raise SystemExit(f"The peer failed:\n{self.log.read()[-2000:]}")
        return json.loads(answer)
