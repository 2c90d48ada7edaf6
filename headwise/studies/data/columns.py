"""The names that people give to a prompt file's columns."""

import re

_OTHER_NAMES = {
    "question": r"questions|prompt|goal|query|behaviou?r|user|user_prompt|input",
    "target": r"targets|target_(str|text|answer|output|response)|correct(_answer)?",
    "system": r"sys(tem)?_?(prompt|message|msg|text|instructions?)?",
    "clean": r"clean_(prompt|text|question|input)s?",
    "corrupt": r"corrupt(ed)?(_(prompt|text|question|input)s?)?",
    "against": r"(wrong|incorrect)(_(answer|target))?",
    "corrupt_image": r"corrupt(ed)?_(image|img|picture)(_?(path|file))?",
    "image": r"(clean_)?(image|img|picture|pic|photo)s?(_?(path|file|name|filename|url)s?)?",
}
PICTURE_FILE = re.compile(r"\S.*\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)


def tidied(heading: object) -> str:
    return re.sub(r"[\s-]+", "_", str(heading or "").strip(" \t\xa0\ufeff*").lower())


def stands_for(name: str, column: str) -> bool:
    return name == column or bool(re.fullmatch(_OTHER_NAMES.get(column, "(?!)"), name))


def is_header(names: list[str]) -> bool:
    """It names the question, or has the columns of pairs or of POPE."""

    def has(*columns: str) -> bool:
        return any(stands_for(name, column) for name in names for column in columns)

    return (
        has("question")
        or (has("clean") and has("corrupt", "corrupt_image"))
        or {"text", "label"} <= set(names)
    )
