"""The regular expressions of a JSON schema: limits on what they cost, and those that stand in for formats."""

import re

from bypath.engine.sampling import SchemaError

# llguidance's cost grows with the square of a pattern's optional parts, and at each token with the text it forces.
MOST_OPERATORS, MOST_FORCED_CHARACTERS = 500, 10_000
PART = re.compile(r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?[^:>)]*[:>]|\{\d+(?:,\d*)?\}|.", re.DOTALL)
ANY_BUT_A_LINE_BREAK = r"[^\n\r\u2028\u2029]"  # what a dot means in JSON Schema; llguidance leaves out only \n

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_LABEL = "[A-Za-z0-9](-?[A-Za-z0-9]){0,19}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_MAILBOX = r"[A-Za-z0-9_%+-](\.?[A-Za-z0-9_%+-]){0,31}"
# llguidance's own forms of these let in values that are not valid, such as 2023-02-29.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": _HOST,
    "email": rf"{_MAILBOX}@{_LABEL}(\.{_LABEL}){{1,3}}",
}


def checked_pattern(pattern: str) -> str:
    """As llguidance must be given it."""
    parts = PART.findall(pattern)
    if (operators := sum(part[0] in "(?*+{" for part in parts)) > MOST_OPERATORS:
        raise SchemaError(f"A pattern has {operators:,} groups and repeats, past the limit of {MOST_OPERATORS:,}.")
    if _forced_length(parts) > MOST_FORCED_CHARACTERS:
        raise SchemaError(f"A pattern demands a string past the limit of {MOST_FORCED_CHARACTERS:,} characters.")
    return "".join(ANY_BUT_A_LINE_BREAK if part == "." else part for part in parts)


def _forced_length(parts: list[str]) -> int:
    """The most characters that a match can be bound to, once it has chosen its branches."""
    groups, longest, branch, last = [], 0, 0, 0
    for part in parts:
        if part[0] == "(":
            groups.append((longest, branch))
            longest = branch = last = 0
        elif part == ")" and groups:
            last = max(longest, branch)
            longest, branch = groups.pop()
            branch += last
        elif part == "|":
            longest, branch, last = max(longest, branch), 0, 0
        elif count := re.match(r"\{(\d{1,12})", part):
            repeated = last * max(1, int(count[1]))
            branch, last = branch - last + repeated, repeated
        elif part not in "?*+^$":
            branch, last = branch + 1, 1
    return max(longest, branch)
