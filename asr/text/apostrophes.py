"""Tells the apostrophes that are punctuation from those that are letters."""

import re
import unicodedata

TURNED_COMMA = "ʻ"  # U+02BB. Always a letter: the ʻokina of Polynesia, and half of Uzbek's oʻ and gʻ.
MODIFIER = "ʼ"  # U+02BC. Unicode calls it a letter, and Ukrainian keyboards give it for the apostrophe.

_ENGLISH_ENDING = r"(?:s|d|ll|re|ve|clock)\b"
_UZBEK_QUOTE = re.compile(f"(?<=[og])‘(?!{_ENGLISH_ENDING})", re.IGNORECASE)
_GERMAN_OPENING_QUOTE = "‚"  # ‘ then closes it.
_LOOKALIKE = re.compile(f"[{MODIFIER}′‛]")
_OKINA = re.compile(f"['{MODIFIER}](?=[aeiouāēīōūáéíóú])", re.IGNORECASE)
# Where any apostrophe stands for the turned comma, by language.
LETTER_PLACES = {
    "uz": re.compile(f"(?<=[og])['{MODIFIER}]", re.IGNORECASE),
    **dict.fromkeys(["haw", "sm", "to", "ty"], _OKINA),
}


def restore_letters(text: str) -> str:
    """No quotation opens straight after a letter, so the ‘ of o‘ and g‘ is Uzbek's turned comma."""
    return text if _GERMAN_OPENING_QUOTE in text else _UZBEK_QUOTE.sub(TURNED_COMMA, text)


def unify(text: str, language: str, keep: str) -> str:
    """For text whose curly quotes are straight already. Inside a word, the other look-alikes become ' too."""

    def straight(found: re.Match[str]) -> str:
        return "'" if is_inside_word(found) and found[0] not in keep else found[0]

    if language in LETTER_PLACES:
        text = LETTER_PLACES[language].sub(TURNED_COMMA, text)
    return _LOOKALIKE.sub(straight, text)


def is_inside_word(mark: re.Match[str]) -> bool:
    text = mark.string
    at = mark.start()
    return at > 0 and unicodedata.category(text[at - 1])[0] in "LMN" and text[at + 1 : at + 2].isalpha()
