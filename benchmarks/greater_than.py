"""GPT-2's greater-than circuit, beside the values published with EAP-IG (arXiv 2403.17806).

--data is greater_than_data.csv from github.com/hannamw/EAP-IG, with clean, corrupted and label.
"""

import argparse
from dataclasses import dataclass

import pandas as pd
import torch

import headwise as hw
from headwise import circuits, extend


@dataclass(frozen=True)
class NotLater(extend.Loss):
    """P(the prompt's own year or an earlier one), less P(a later one). That year is its target."""

    years: tuple[int, ...]

    def measure(self, anatomy: extend.Anatomy, prompt: hw.Prompt) -> extend.Measure:
        signs = 1 - 2.0 * (torch.arange(100) > int(prompt.target))

        def difference(logits: torch.Tensor, _: extend.Place) -> torch.Tensor:
            return logits[:, 0].softmax(-1)[:, list(self.years)] @ signs.to(logits)

        tap = extend.Tap(extend.Point("logits"), difference, prompt.output_rows[:1])
        return extend.Measure([tap], lambda readings: extend.Value(readings[tap]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    table, lens = pd.read_csv(parser.parse_args().data), hw.load("openai-community/gpt2")
    start, names = lens.tokenizer.bos_token, [f"{year:02}" for year in range(100)]
    loss = NotLater(tuple(lens.tokenizer.encode(name)[0] for name in names))

    def prompt(text: str, year: int) -> hw.Prompt:
        """The year is joined on as an id, since as text it could fuse with its century."""
        ids = (*lens.tokenizer.encode(start + text), loss.years[year])
        return hw.Prompt(ids, spans=extend.Spans({"target": [len(ids) - 1]}), target=names[year])

    clean, corrupt = (
        list(map(prompt, table[side], table["label"])) for side in ("clean", "corrupted")
    )
    task = lens, clean, corrupt, loss

    def show(name: str, circuit: object, published: float) -> None:
        value = -float(circuits.evaluate(*task, circuit).mean())
        print(f"{name}: {value:.5f} (published: {published})", flush=True)

    scores = circuits.edges(*task, method="eap")
    show(f"All {int(scores.count()):,} edges", scores, 0.81432)
    show("No edge", [], -0.457)
    # The five runs of each grid overlap in four.
    first, middle = (circuits.edges(*task, steps=x) for x in ([0], [0.2, 0.4, 0.6, 0.8]))
    for name, own, published in (
        ("EAP", scores, 0.65633),
        ("EAP-IG, k = 1 to 5", 4 * middle + scores, 0.74491),
        ("EAP-IG, k = 0 to 4", first + 4 * middle, 0.74491),
    ):
        edges = circuits.table(circuits.top(own, 200))
        size = f"{edges['source'].nunique() + 1} nodes and {len(edges)} edges"
        show(f"Top 200 by {name}, {size}", edges, published)


if __name__ == "__main__":
    main()
