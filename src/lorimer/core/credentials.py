"""This module recognises a credential in any text, by its form or by where it appears."""

import re

_SECRET_WORD = r"(?:key|token|secret|passw(?:or)?d|pwd|credential|signature)"
# This is 16 letters and digits in a row, with some of each, or else a UUID. Placeholders have neither.
_RANDOM_PART = r"(?:(?=[a-z]{0,64}\d)(?=\d{0,64}[a-z])[a-z\d]{16}|[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12})"
_RANDOM_VALUE = rf"[\w+/.-]{{0,64}}?{_RANDOM_PART}[\w+/.=-]*"
# These stand for a credential, and are not one: ${token}, $(cat key), $TOKEN, {token}, <token>, [hidden], %s.
_PLACEHOLDER = r"\$[{(]|(?-i:\$[A-Z_][A-Z\d_]*\b)|\{\{? ?[\w.]+ ?\}|<[\w-]+>|\[\w+\]|%s\b"
# Only a password that a person chose is likely to start with $. Elsewhere, $token is a variable too.
_NO_VARIABLE = rf"(?!\$|{_PLACEHOLDER})"
# Database addresses may have any character in a password. A port and a path may also come before an @.
_PASSWORD = r"(?!\d+[?#])[^/\s]+|(?!\d+\W|/)[^@\s\"']{1,200}"
_QUERY_NAME = rf"(?:[\w-]{{0,40}}{_SECRET_WORD}|auth|authorization|jwt|pass|sig)"

# In each pattern, the first group is the credential.
_PATTERNS = {
    "a password in a URL": rf"://[^/@\s:\[]*:(?!{_PLACEHOLDER})({_PASSWORD})@",
    "a name or key before a URL's @": rf"https?://{_NO_VARIABLE}([^/?#@\s:]+):?@",
    "a key in a URL's query": rf"(?<!&)[?&;]{_QUERY_NAME}={_NO_VARIABLE}([^&#;\s\"']+)",
    "a value that looks like a key": (
        rf"(?:{_SECRET_WORD}[\"']?(?:\s{{0,4}}[=:]\s{{0,4}}| )[\"']?|bearer |basic |[?&]code=)"
        rf"({_RANDOM_VALUE})"
    ),
    "an API key": (
        rf"\b(sk-{_RANDOM_VALUE}|(?:hf|gh[opsu])_[a-z\d]{{30,}}|github_pat_\w{{30,}}|glpat-[\w-]{{20,}})"
    ),
}
_COMPILED = {kind: re.compile(pattern, re.IGNORECASE | re.ASCII) for kind, pattern in _PATTERNS.items()}
_HIDDEN = "[hidden]"


def detect_credential(text: str) -> str | None:
    """Name the kind of credential that the text holds, without quoting it. Return None if it holds none."""
    return next((kind for kind, pattern in _COMPILED.items() if pattern.search(text)), None)


def hide_credentials(text: str) -> str:
    """Replace each credential in the text with "[hidden]"."""
    for pattern in _COMPILED.values():
        text = pattern.sub(_hide_match, text)
    return text


def _hide_match(match: re.Match[str]) -> str:
    before = match.string[match.start() : match.start(1)]
    after = match.string[match.end(1) : match.end()]
    return before + _HIDDEN + after
