"""How often the judges agree with model-labelled answers. One half is held out."""

import argparse
import json
from pathlib import Path

import pandas as pd

from headwise.studies import ModelJudge
from headwise.studies.judging.judges import JUDGES, says_yes

ANSWERS = Path(__file__).parents[1] / "tests" / "studies" / "labelled_answers.csv"
VERDICTS = {True: "true", False: "false", None: "unclear"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["development", "held out"], default="development")
    parser.add_argument("--model", help="a model to judge in place of the rules")
    parser.add_argument("--hallusionbench", type=Path, help="its file of sample answers")
    options = parser.parse_args()
    rows = pd.read_csv(ANSWERS, keep_default_na=False, dtype=str).query("half == @options.half")
    model = options.model and ModelJudge(options.model)
    rows["verdict"] = [
        VERDICTS[(model or JUDGES[row.judge])(row.question, row.expected or None, row.answer)]
        for row in rows.itertuples()
    ]
    agrees = rows["verdict"] == rows["label"]
    print(rows[~agrees].drop(columns="half").to_csv(index=False))
    print(agrees.groupby(rows["judge"]).agg(["sum", "size"]), f"\nIn all: {agrees.mean():.1%}")
    if options.hallusionbench:
        samples = json.loads(options.hallusionbench.read_bytes())
        said = [says_yes(each["model_prediction"], each["question"]) for each in samples]
        print(f"HallusionBench: {said.count(None)} of {len(said)} unclear")


if __name__ == "__main__":
    main()
