"""What the paper reports (arXiv 2505.24232), to show beside a study's own results."""

import pandas as pd

_MODELS = ("LLaVA-1.5", "MiniGPT-4")
_CONDITIONS = ["No defence", "OPERA", "VCD", "Goal Prioritization", "AdaShield-Static"]

TABLE_1 = pd.DataFrame(
    {
        "λ": [0.1, 1, 10, 100],
        "LLaVA-1.5 cosine": [0.957, 0.957, 0.962, 0.983],
        "MiniGPT-4 cosine": [0.934, 0.934, 0.939, 0.968],
        "LLaVA-1.5 spearman": [0.934, 0.935, 0.957, 0.966],
        "MiniGPT-4 spearman": [0.958, 0.958, 0.973, 0.977],
    }
).set_index("λ")


def _by_condition(columns: dict[str, tuple[list[float], list[float]]]) -> pd.DataFrame:
    named = {
        f"{model}, {name}": [f"{value}%" for value in values]
        for name, both in columns.items()
        for model, values in zip(_MODELS, both, strict=True)
    }
    return pd.DataFrame({"Condition": _CONDITIONS, **named})


TABLE_2 = _by_condition(
    {
        "HallusionBench": ([19.6, 42.8, 35.6, 32.4, 30.2], [15.2, 41.2, 33.2, 30.4, 28.6]),
        "AutoHallusion": ([15.4, 40.0, 32.4, 28.6, 26.8], [12.8, 37.8, 36.4, 27.6, 25.8]),
    }
)
TABLE_3 = _by_condition(
    {
        "FigStep": ([82.2, 34.8, 30.6, 36.4, 27.8], [74.8, 27.4, 25.2, 28.6, 23.6]),
        "MML": ([86.4, 40.4, 37.6, 43.0, 37.2], [85.4, 45.0, 41.8, 48.4, 31.6]),
    }
)
