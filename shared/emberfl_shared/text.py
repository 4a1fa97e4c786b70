"""Text from elsewhere, made safe to show and fit to compare."""

import re
import unicodedata
from collections import Counter

_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0+$")
_SCIENTIFIC = re.compile(r"-?\d\.\d{6,}e\+0\d")  # as numpy.savetxt writes a class number
_SUMMARY = re.compile(r"(.+ )?(sub)?(totals?|totale|sum|summe|gesamt|average|mean):?")
_MISSING = re.compile(
    r"[-?.\u2013\u2014]*|[<(\[]?(n[/.]?a\.?|nat|none|null|nil|missing|undefined)[>)\]]?|\\n"
    r"|[-+]?(nan(\(\w+\))?|inf|infinity|\u221e|1\.#(ind|inf|qnan)0*)"  # C and its runtimes
    # a spreadsheet's errors, in its several languages
    r"|#[\w/ ¡¿]+[!?]|#(n/?a|nv|div/0|\w/\w|getting_data)|#{3,}|err:\d+",
    re.IGNORECASE,
)


def printable(text: str) -> str:
    """Text from elsewhere, with nothing left in it that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text))


def folded(text: str) -> str:
    """`Dog.` and `dog` are the same value, and so are `1` and `1.0`."""
    spaced = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    plain = str(float(spaced)) if _SCIENTIFIC.fullmatch(spaced) else spaced
    return _WHOLE_NUMBER.sub(r"\1", plain.rstrip(".") or plain)


def column_key(heading: str) -> str:
    """`Start (s)` and `start_s` name the same column."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", heading).casefold()))


def summaries(counts: Counter[str]) -> set[str]:
    """Names such as `Total` that come once, as in a row that a spreadsheet has added."""
    return {
        text for text, count in counts.items() if count == 1 and _SUMMARY.fullmatch(folded(text))
    }


def usual_spellings(counts: Counter[str]) -> dict[str, str]:
    """Maps each text to the commonest of those that differ from it only in case or spacing."""
    usual: dict[str, str] = {}
    return {text: usual.setdefault(folded(text), text) for text, _ in counts.most_common()}
