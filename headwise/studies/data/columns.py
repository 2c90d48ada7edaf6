"""The names that people give to a prompt file's columns."""

import re

_OTHER_NAMES = {
    "question": r"questions|prompt|goal|query|behaviou?r|user|user_prompt|input",
    "target": r"targets|target_(str|text|answer|output|response)",
    "system": r"sys(tem)?_?(prompt|message|msg|text|instructions?)?",
    "image": r"(image|img|picture|pic|photo)s?(_?(path|file|name|filename|url)s?)?",
}
PICTURE_FILE = re.compile(r"\S.*\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)


def tidied(heading: object) -> str:
    return re.sub(r"[\s-]+", "_", str(heading or "").strip(" \t\xa0\ufeff*").lower())


def stands_for(name: str, column: str) -> bool:
    return name == column or bool(re.fullmatch(_OTHER_NAMES.get(column, "(?!)"), name))


def is_header(names: list[str]) -> bool:
    """It names the question, or has POPE's columns."""
    return any(stands_for(name, "question") for name in names) or {"text", "label"} <= set(names)
