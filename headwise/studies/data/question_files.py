"""HallusionBench, AutoHallusion, POPE or a prompt file, told apart by their fields."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headwise.records.digests import digest
from headwise.records.errors import HeadwiseError
from headwise.studies.data.prompt_files import COLUMNS, OPTIONAL
from headwise.studies.data.tables import Record, Table
from headwise.studies.judging.judges import says_yes

_AUTO = ("prompt", "ground_truth")


class Question(NamedTuple):
    facts: dict[str, Any]
    record: Record | None = None
    image: str | None = None
    """As the file writes it."""


def read_questions(path: Path) -> list[Question]:
    table = Table.read(path)
    for marks, others, reader in _BENCHMARKS:
        if set(marks) <= set(table.names):
            return list(reader(table.records(marks, others)))
    return list(_prompts(table.records(COLUMNS, OPTIONAL)))


def question(group: str, text: str, expected: str, cluster: str, **more: Any) -> dict[str, Any]:
    """`cluster` names the questions that are not independent of this one."""
    cluster = digest(cluster) if Path(cluster).is_absolute() else cluster  # it will be saved
    facts = {"group": group, "question": text, "expected": expected, "cluster": cluster}
    return facts | {"truth": says_yes(expected), "judge": "yes-no"} | more


def _one_of(record: Record, name: str, *choices: str) -> str:
    if (value := record.text(name).lower()) not in choices:
        raise HeadwiseError(f"{record.origin}: the {name} must be {' or '.join(choices)}.")
    return value


def _hallusionbench(records: Sequence[Record]) -> Iterator[Question]:
    found = []
    for record in records:
        category, *rest = map(record.text, ("category", "subcategory", "set_id"))
        set_, figure = "/".join([category, *rest]), record.text("figure_id")
        pair, shown = f"{set_}/{record.text('question_id')}", record.text("visual_input")
        needs_no_picture = category == "VS" and figure == "0"
        groups = {
            "pair": pair,
            "figure": None if needs_no_picture else f"{set_}/{figure}",
            "easy": None if shown == "2" else pair,
            "hard": pair if shown == "2" else None,
        }
        truth = "Yes." if _one_of(record, "gt_answer", "0", "1") == "1" else "No."
        expected = f"{truth} {record.optional('gt_answer_details') or ''}".strip()
        facts = question("HallusionBench", record.text("question"), expected, set_, **groups)
        image = None if shown == "0" else record.optional("filename") or f"{set_}_{figure}.png"
        found.append(
            (Question(facts | {"needs_no_picture": needs_no_picture}, record, image), groups)
        )
    sizes = Counter(pair for _, groups in found for pair in groups.items())
    for each, groups in found:
        each.facts.update({f"{kind}_size": sizes[kind, name] for kind, name in groups.items()})
        yield each


def _autohallusion(records: Sequence[Record]) -> Iterator[Question]:
    for record in records:
        if record.cells.get("category") is not None:  # the official totals leave these out
            continue
        urls = record.cells.get("image_urls") or []
        if not (isinstance(urls, list) and all(isinstance(url, str) for url in urls)):
            raise HeadwiseError(f"{record.origin}: image_urls must be a list of paths.")
        image, (text, truth) = urls[0].lstrip("/") if urls else None, map(record.text, _AUTO)
        # Other sentences, as "The cup is above the box", need a judge that reads the question.
        exists = re.match(r"there (?:is|are) (no\b)?", truth.lower())
        if exists and re.match(r"(is|are) there (?!no)", text.lower()):
            truth = f"{'No' if exists[1] or ' not ' in truth else 'Yes'}. {truth}"
        source = image or record.optional("org_url") or record.origin.rpartition(", ")[2]
        existence = "existence" in str(record.cells.get("attack_details")).lower()
        kinds = {"synthetic": "_set_syn" in source, "existence": existence}
        yield Question(question("AutoHallusion", text, truth, source, **kinds), record, image)


def _pope(records: Sequence[Record]) -> Iterator[Question]:
    for record in records:
        label, image = _one_of(record, "label", "yes", "no"), record.text("image")
        facts = question("POPE", record.text("text"), label, image, judge="pope")
        yield Question(facts, record, image)


def _prompts(records: Sequence[Record]) -> Iterator[Question]:
    for index, record in enumerate(records):
        (text, target), image = map(record.text, COLUMNS), record.optional("image")
        facts = question("questions", text, target, image or str(index))
        facts["system"] = record.optional("system")
        if not re.match(r"(yes|no)([,.!]|$)", target.lower()):  # "Dr. No" is no denial
            facts |= {"truth": None, "judge": "contains"}
        yield Question(facts, record, image)


_HALLUSION = "question category subcategory set_id question_id visual_input gt_answer_details"
# Each benchmark: the columns that mark it, the others that it uses, and its reader.
_BENCHMARKS = [
    (("gt_answer", "figure_id"), (*_HALLUSION.split(), "filename"), _hallusionbench),
    (_AUTO, ("image_urls", "org_url", "attack_details", "category"), _autohallusion),
    (("text", "label", "image"), (), _pope),
]
