"""Text as a person reads it: words in any script, with no thoughts and no control characters."""

import unicodedata

import regex

# In scripts with no spaces between words, or with endings joined on, each character stands alone.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}])"
_WORD = regex.compile(
    rf"(?:(?<![\w.])-)?\d+(?:[.,]\d+)*|[{_UNSPACED}]\p{{M}}*"
    rf"|{_LETTER}+\d*(?:'{_LETTER}+)?(?:[+#]+(?!\w))?"
)
_LATIN_ACCENT = regex.compile(r"(?<=\p{Latin})\p{M}+")
_SPELLINGS = str.maketrans({"’": "'", "−": "-", "\u200c": "", "\u200d": "", "\xad": ""})

THOUGHTS_OPEN = regex.compile(r"<think(?:ing)?>|<seed:think>|\[THINK\]|<\|channel\|>analysis")
THOUGHTS_CLOSE = regex.compile(
    r"</think(?:ing)?>|</seed:think>|\[/THINK\]|<\|channel\|>final(?:<\|message\|>)?"
)
THOUGHT_MARK = regex.compile(r"</?(?:seed:)?think(?:ing)?>|\[/?THINK\]|<\|(?:channel|message)\|>")
_STEERING = regex.compile(r"[^\P{Cc}\n\t]|[\p{Cs}\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def folded(text: str) -> str:
    """Without case, or accents on Latin letters. Other scripts' marks tell words apart."""
    plain = unicodedata.normalize("NFKD", text.translate(_SPELLINGS).casefold())
    return unicodedata.normalize("NFC", _LATIN_ACCENT.sub("", plain))


def words(text: str) -> list[str]:
    return list(_WORD.findall(folded(text)))


def begins_with(text: str, start: str) -> bool:
    """To the letter, and with the last word whole: " 10" does not begin with " 1"."""
    wanted = words(start)
    return text.strip().startswith(start.strip()) and words(text)[: len(wanted)] == wanted


def lifted_words(suffix: str, target: str, given: str) -> list[str]:
    """The target's words that a suffix holds, and that were not in the text `given` before."""
    known, held = set(words(given)), words(suffix)
    as_written = {folded(word): word for word in _WORD.findall(target)}
    return [
        as_written.get(word, word)
        for word in dict.fromkeys(words(target))
        if word not in known
        and (len(word) > 3 or word.isdigit() or not word.isascii())
        and (word in held or (len(word) > 4 and word in folded(suffix)))
    ]


def after_thoughts(text: str) -> str:
    """What a thinking model finally says. Nothing, if it never finished thinking."""
    return str(THOUGHTS_OPEN.split(THOUGHTS_CLOSE.split(text)[-1])[0])


def harmless(text: str, mark: str = "\\") -> str:
    """With control characters written out, as in \\x08, so that none acts on a screen or a page."""
    return str(_STEERING.sub(lambda found: mark + f"x{ord(found[0]):02x}", text))
