"""The built-in data set: which part of Python's manual is this sentence from?

The text is `pydoc_data.topics`, which `help()` shows, so it varies a little with the Python version.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from leanstep.cli.data.labelled import Example

_SUBJECTS = {
    "containers": "typesseq typesseq-mutable typesmapping",
    "debugger": "debugger",
    "expressions": "binary bitwise booleans calls comparisons exprlists operator-summary power shifting slicings unary",
    "special methods": "specialnames",
    "statements": "compound assert assignment augassign break continue del global import raise return yield",
    "strings": "strings string-methods formatstrings",
}
_FEWEST_WORDS = 6
_MOST_PIECES = 36  # words and punctuation marks; a batch costs as much as its longest sentence
_REPEATED_RUN = 8  # words


def examples() -> list[Example]:
    """Sentences, grouped by paragraph. The manual repeats itself, so one that shares a run of words is left out."""
    from pydoc_data.topics import topics

    found = []
    seen: set[tuple[str, ...]] = set()
    for subject, names in _SUBJECTS.items():
        for paragraph in _prose("\n\n".join(topics.get(name, "") for name in names.split())):
            for sentence in re.split(r"(?<=[a-z\")]\.) (?=[A-Z])", paragraph):
                words = re.findall(r"\w+", sentence.lower())
                starts = range(max(1, len(words) - _REPEATED_RUN + 1))
                runs = {tuple(words[start : start + _REPEATED_RUN]) for start in starts}
                short = len(re.findall(r"[^\W_]+|\S", sentence)) <= _MOST_PIECES
                if len(words) >= _FEWEST_WORDS and short and seen.isdisjoint(runs):
                    seen |= runs
                    found.append(Example(sentence, subject, paragraph))
    return found


def _prose(text: str) -> Iterator[str]:
    """Paragraphs, without headings, tables, grammar and code."""
    for block in re.split(r"\n\s*\n", text):
        paragraph = " ".join(block.split())
        if paragraph.endswith((".", ":")) and not re.search(r">>>|::=|[-=*]{4}| \| |^(def|class) ", paragraph):
            yield paragraph
