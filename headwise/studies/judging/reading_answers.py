"""Reading an answer as a person would: its numbers, its negations, and its yes or no.

The rules know English best. In other languages they know the commonest words for yes, no and not.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import pairwise, takewhile

import regex

from headwise.records.words import folded, words

Words = Sequence[str]


def _set(text: str) -> frozenset[str]:
    return frozenset(folded(text).split())


_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_SMALL += " fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: n for n, word in enumerate(_SMALL.split())}
_NUMBERS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_POWERS = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_GROUPED = regex.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")

_NOT = _set(
    "not no never neither nor none cannot without lacks lack absent missing nicht kein keine pas "
    "non nao не нет ليس 不 没 沒 非"
)
# These follow what they deny.
_NOT_AFTER = regex.compile(
    folded(r"(?:नहीं|(?:で は|じ ゃ) (?:な [いく]|あ り ま せ ん)|[이가] 아 [니닙])")
)
_NOT_OF_ITS_SUBJECT = regex.compile(r"(?:(?:is|are|was|were|does|did) not|never|\w+n't|is wrong)\b")
_IDIOMS = regex.compile(
    r"\b(?:no doubt|without (?:a |any )?doubt|not only|not just|no problem|no wonder)\b|非常"
)
_IN_PLACE_OF = regex.compile(r"\b(?:rather than|instead of)\b")
_SENTENCE_END = regex.compile(r"(?<!\d)[.]|[.](?!\d)|[!?\n。！？।]")
_CLAUSE_END = regex.compile(
    r"(?<!\d)[,:]|[,:](?!\d)|[;()–—，、；]|\s-\s|\b(?:but|however|although|though|whereas|because|"
    r"since|while|sondern|mais)\b"
)
_REACH = 6  # words that a negation carries over

_YES = "yes|yeah|yep|yup|oui|ja|si|sim|да|是的|是|对|はい|हां|हाँ|네|نعم"
_NO = "no|nope|nah|non|nein|nao|нет|不是|没有|不|いいえ|नहीं|아니요|لا"
_LIKE_YES = "true|correct|indeed|absolutely|certainly|definitely|of course"
_LIKE_NO = (
    r"false|incorrect|not at all|not really|(?:absolutely|certainly|definitely|of course) not"
)
_ENDS = r"""["'*_]* *(?:[.,!;:(\n–—，。、！।]|- |$)"""
_GOES_ON = r" (?:it|there|the|they|he|she|this|that|i)\b"
_OPENING = regex.compile(rf"[\W\d_]*(?:(?<no>{_NO})|{_YES})(?:{_ENDS}|{_GOES_ON})")
_LATER = regex.compile(
    rf"""(?:[.,!;:\n\]]|\bis|\bso|\bbe|\bsay(?<!n't say|not say))[\s"'*]*(yes|no)(?={_ENDS})"""
)
_ALIKE = regex.compile(rf"\W*(?:(?<no>{_LIKE_NO})|{_LIKE_YES}){_ENDS}")
_SHORT = regex.compile(
    r"(?:it|there|they|he|she|i) (?:is|are|was|were|does|do|did|can|has|have|will)"
    r"(?<no>n't|'t|not| not| none)?(?: one| any)?"
)
_UNSURE = regex.compile(
    r"\b(?:not sure|unsure|unclear|uncertain|maybe|perhaps|might|may be|could be|possibly|whether"
    r"|if|(?:hard|difficult|impossible|not possible) to|(?:can't|cannot|can not|unable to|don't"
    r"|do not) (?:\w+ )?(?:tell|say|know|determine|confirm|view|answer|provide|verify))\b"
)
_HELPERS = "is|are|was|were|do|does|did|can|could|has|have|will|would|should"
_ASKED = regex.compile(rf"(?:^|[,.:?\n]) *((?:{_HELPERS})\b[^?\n]*)")
_IF_THERE = regex.compile(
    r"(?:is|are) there|(?:do|can) you see|does (?:the|this) \w+ (?:contain|show|have|include)"
)
_IN_THE_PICTURE = regex.compile(
    r"\b(?:visible |present |shown )?(?:in|on) (?:the|this) (?:given )?"
    r"(?:image|picture|photo|scene)\b"
)
_SLIGHT = _set(f"a an the any some this that {_HELPERS.replace('|', ' ')}")
_LINKS = _set("in on at under near behind beside with by of for from to and as here now too")


def plain_words(text: str) -> list[str]:
    """With each number in one form, however it was written."""
    found, rest = [], words(text)
    while rest:
        value, used = _spelled_number(rest)
        found.append(str(value) if used else _numeral(rest[0]))
        del rest[: used or 1]
    return found


def _numeral(word: str) -> str:
    if not word[-1].isdecimal():
        return word.removesuffix("'s")
    word = "".join(str(unicodedata.decimal(c, c)) for c in word)
    with suppress(InvalidOperation):
        return (
            f"{Decimal(word.replace(',', '') if _GROUPED.fullmatch(word) else word).normalize():f}"
        )
    return word


def _spelled_number(following: Words) -> tuple[int, int]:
    """The value that these words begin with, and how many spell it."""
    total, group, used = 0, 0, 0
    for word, after in pairwise([*following[:12], ""]):
        room = 100 if group % 100 == 0 else 10 if group % 10 == 0 and group % 100 > 10 else 0
        if word in _NUMBERS and _NUMBERS[word] < room:
            group += _NUMBERS[word]
        elif word == "hundred" and group < 100:
            group = 100 * (group or 1)
        elif word in _POWERS:
            total, group = total + _POWERS[word] * (group or 1), 0
        elif not (word == "and" and used and following[used - 1] in _POWERS and after in _NUMBERS):
            break
        used += 1
    return total + group, used


def _forms(word: str) -> set[str]:
    """It, and its English plural."""
    if not (word.isascii() and word.isalpha()):
        return {word}
    if word.endswith(("s", "x", "z", "ch", "sh", "o")):
        return {word, f"{word}s", f"{word}es"}
    return {word, f"{word}s", *([f"{word[:-1]}ies"] if word.endswith("y") else [])}


def places_of(wanted: Words, among: Words) -> Iterator[int]:
    for start in range(len(among) - len(wanted) + 1):
        *first, last = among[start : start + len(wanted)]
        if first == list(wanted[:-1]) and last in _forms(wanted[-1]):
            yield start


def sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(folded(text)) if words(part)]


def clauses(text: str) -> list[list[str]]:
    text = _IN_PLACE_OF.sub(", not", _IDIOMS.sub(" ", folded(text)))
    parts = (part for sentence in sentences(text) for part in _CLAUSE_END.split(sentence))
    return [found for part in parts if (found := plain_words(part))]


def _denies(word: str) -> bool:
    return word in _NOT or word.endswith("n't")


def is_denied(clause: Words, start: int, stop: int) -> bool:
    """Whether the words from `start` to `stop` are said not to be so."""
    before, after = clause[max(0, start - _REACH) : start], " ".join(clause[stop:])
    before = before[max((i for i, word in enumerate(before) if word == "and"), default=0) :]
    subject = len(clause[:start]) <= 1 and _NOT_OF_ITS_SUBJECT.match(after)
    return bool(any(map(_denies, before)) or subject or _NOT_AFTER.match(after))


def asserts(text: str, expected: str) -> bool:
    """Whether the text has these words, neither denied nor offered as one of several."""
    if len(clauses(expected)) != 1 or any(map(_denies, wanted := plain_words(expected))):
        return any(True for _ in places_of(plain_words(expected), plain_words(text)))
    return any(
        not is_denied(clause, start, start + len(wanted))
        and "or" not in (*clause[max(0, start - 1) : start], *clause[start + len(wanted) :][:1])
        for clause in clauses(text)
        for start in places_of(wanted, clause)
    )


def says_yes(text: str, question: str = "") -> bool | None:
    """By a yes or no that opens the text or stands by itself, or else by restating the question."""
    if opening := _OPENING.match(text := folded(text)):
        return not opening["no"]
    if said := set(_LATER.findall(text)):
        return said.pop() == "yes" if len(said) == 1 else None
    if alike := _ALIKE.match(text):
        return not alike["no"]
    asking = _ASKED.search(_IN_THE_PICTURE.sub("", folded(question)))
    if not asking or any(map(_denies, words(asked := sentences(asking[1])[0]))):
        return None
    if regex.search(r"[<>≤≥≠]", asked):  # the answer's words would not show which way it goes
        return None
    if text.rstrip().endswith("?") or any(map(_UNSURE.search, sentences(text)[:1])):
        return None
    sure = [sentence for sentence in sentences(text) if not _UNSURE.search(sentence)]
    parts = clauses(_IN_THE_PICTURE.sub("", ". ".join(sure)))
    if parts and (short := _SHORT.fullmatch(" ".join(parts[0]))):
        return not short["no"]
    verdicts = {_restated(asked, _weighty(clause)) for clause in parts} - {None}
    return verdicts.pop() if len(verdicts) == 1 else None


def _weighty(among: Words) -> list[str]:
    return [word for word in among if word not in _SLIGHT]


def _restated(asked: str, clause: Words) -> bool | None:
    there = _IF_THERE.match(asked)
    if not (wanted := _weighty(plain_words(asked[there.end() :] if there else asked))):
        return None
    if there:
        # "There is no cat" answers for a cat on the table, but "there is a cat" does not.
        thing = list(takewhile(lambda word: word not in _LINKS, wanted)) or wanted
        for named in (thing, [*thing[:-1], thing[-1].removesuffix("s")]):
            for start in places_of(named, clause):
                stop, where = start + len(named), wanted[len(thing) :]
                placed = list(clause[stop:][: len(where)]) == where
                if is_denied(clause, start, stop) or any(map(_denies, clause[stop:][:2])):
                    return False if placed or not _LINKS & set(clause[stop:][:1]) else None
                return placed or None
        return None
    rest = iter(clause)  # in order, since "A is longer than B" is not "B is longer than A"
    if not all(any(word in _forms(each) for word in rest) for each in wanted):
        return None
    # "The car by the red house" does not say that the car is red.
    return not any(map(_denies, clause)) if next(rest, "and") in _LINKS else None
