"""This module finds the names and texts that a fix introduces and its tests rely on.

Nobody could guess them, so the task's instruction lists them.
"""

import ast
import re
import warnings
from collections.abc import Iterator

from lorimer.tasks.importers.git.fixes import ChangedFile, Fix

_WORD = re.compile(r"[A-Za-z_$][\w$]*")
_STRING_OR_COMMENT = re.compile(
    r"""(?P<quote>\"\"\"|'''|["'`])(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)"""
    r"|/\*.*?\*/|(?://|#)[^\n]*",
    re.S,
)
_MIN_STRING_LENGTH = 6
_MAX_STRING_LENGTH = 200


def describe_interface(fix: Fix) -> list[str]:
    """Return one line of Markdown for each new file, name, signature and text that the tests use."""
    new_test_code = "\n".join(line for change in fix.tests for line in change.added_lines)
    words_in_tests = set(_WORD.findall(new_test_code))
    old_words = {word for change in fix.code for word in _WORD.findall(change.before)}
    test_strings = {text for change in fix.tests for text in _find_strings(change.after)}
    test_strings = {text for text in test_strings if text in new_test_code and text != "use strict"}

    lines = []
    for change in fix.code:
        stem = change.path.rpartition("/")[2].partition(".")[0]
        if change.path not in fix.before and stem in new_test_code:
            lines.append(f"a new file, `{change.path}`")

        signatures = list(_iter_new_signatures(change, words_in_tests))
        words_in_signatures = set(_WORD.findall(" ".join(signatures)))
        new_words = set(_WORD.findall(_strip_strings_and_comments(change.after))) - old_words
        candidates = (new_words - words_in_signatures) & words_in_tests
        names = sorted(word for word in candidates if _is_interface_name(word, change, fix))
        lines += [f"`{name}` in `{change.path}`" for name in (*signatures, *names)]

        strings = [text for text in _find_new_strings(change, test_strings) if text not in names]
        lines += [f"the text `{text}`, from `{change.path}`" for text in strings]
    return lines


def _iter_new_signatures(change: ChangedFile, words_in_tests: set[str]) -> Iterator[str]:
    """Yield the Python definitions that are new or have other parameters, if the tests name them."""
    old_signatures = _read_signatures(change.path, change.before)
    for name, signature in _read_signatures(change.path, change.after).items():
        parts = name.split(".")
        is_constructor = parts[-1] in ("__init__", "__new__") and len(parts) > 1
        called_as = parts[-2] if is_constructor else parts[-1]
        if old_signatures.get(name) != signature and called_as in words_in_tests:
            yield signature


def _read_signatures(path: str, source: str) -> dict[str, str]:
    """Return the signature of each definition in a Python file, by its qualified name."""
    if not path.endswith(".py"):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):
            return dict(_iter_signatures(ast.parse(source).body, prefix=""))
    except (SyntaxError, ValueError, RecursionError):
        return {}


def _iter_signatures(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield prefix + node.name, f"class {prefix}{node.name}"
            yield from _iter_signatures(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                if isinstance(target, ast.Name):
                    yield prefix + target.id, prefix + target.id
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            name = prefix + node.name
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            yield name, name if is_property else f"{name}({ast.unparse(node.args)})"


def _is_interface_name(word: str, change: ChangedFile, fix: Fix) -> bool:
    """Return whether the fix defines a name, which is then no local variable or library's name."""
    name = re.escape(word)
    definition = (
        rf"\b(function\*?|func|fn|def|class|type|struct|enum|interface|export \w+) +(\([^)]*\) *)?{name}\b"
        rf"|^((const|let|var) )?{name} *=|\.{name} *=[^=]|^[ \t]*(\w+ +)*{name}\([^)]*\)[^\n;]*\{{"
    )
    code = _strip_strings_and_comments(change.after)
    tests = _strip_strings_and_comments("\n".join(test.after for test in fix.tests))
    if re.search(definition, code, re.M):
        return True

    # An option is a key that the tests pass and the code reads. A field goes the other way.
    tests_pass_key = re.search(rf"[{{,]\s*{name}:", tests)
    is_option = tests_pass_key and re.search(rf"\.{name}\b|[{{,]\s*{name}\s*[,}}=]", code)
    is_field = re.search(rf"\.{name}\b", tests) and re.search(rf"[{{,]\s*{name}\s*[:,}}]", code)
    return bool(is_option or is_field)


def _find_new_strings(change: ChangedFile, test_strings: set[str]) -> list[str]:
    """Return the strings, such as error messages, that the tests expect and the fix is the first to write."""
    new_strings = [text for text in _find_strings(change.after) if text not in change.before]
    unseen_test_strings = [text for text in test_strings if text not in change.before]
    new_phrases = [text for text in new_strings if " " in text.strip()]

    # A test may expect a part of a new string, or a longer text that contains one.
    parts = {text for text in unseen_test_strings if any(text in new for new in new_strings)}
    contained = {phrase for phrase in new_phrases if any(phrase in text for text in test_strings)}
    return sorted(parts | contained)


def _find_strings(source: str) -> list[str]:
    """Return the one-line string literals of moderate length. Docstrings are not among them."""
    texts = [match["text"] for match in _STRING_OR_COMMENT.finditer(source) if len(match["quote"] or "") == 1]
    return [
        text for text in texts if _MIN_STRING_LENGTH <= len(text) <= _MAX_STRING_LENGTH and "\n" not in text
    ]


def _strip_strings_and_comments(source: str) -> str:
    return _STRING_OR_COMMENT.sub(" ", source)
