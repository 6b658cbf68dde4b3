"""This module adds markers to Python tests. It only inserts text, so tracebacks keep their line numbers."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from lorimer.reward.forgery.instrument.languages import RUNTIME_FOLDER, writes_reward

_EXITS = ("sys.exit", "os._exit", "exit", "quit", "SystemExit")
_COMPARING_CALL = re.compile(r"(?i)assert\w*(equals?|in)$|^eq_$")
_RUNS_ITS_TESTS = re.compile(r"\b(unittest|absltest)\.main\(|^main\(verbosity")
_CHECKS_SOMETHING = re.compile(r"\bassert|\bexit\(|\braise\b|\bdef test")
_USES_WILDCARDS = re.compile(r"\bANY\b|dirty_equals|\banys\b")
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)

# These match what a traceback shows of the insertions, and what pytest explains of them.
_INSERTED_STATEMENT = re.compile(
    r"_lorimer = __import__\(.{0,600}?\); _lorimer_probe = _lorimer\.probe(; )?|; _lorimer\.end\(\)"
)
_INSERTED_CALL = re.compile(r"_lorimer_probe\(\(|\), line=\d+\)")
_EXPLAINED_CALL = re.compile(r"^E? *+\+ ++(?:where|and) [^\n]*? = _lorimer_probe\(.*\n", re.M)


@dataclass(frozen=True)
class _Insertion:
    """An _Insertion is text to add at one position of a source file."""

    line: int
    column: int  # in bytes of UTF-8, as `ast` counts
    text: str


def instrument_python(source: str, name: str) -> str:
    """Return the source with markers, or unchanged if it checks nothing or cannot be parsed."""
    if not _CHECKS_SOMETHING.search(source):
        return source
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return source
    statements = _skip_preamble(module)
    if not statements:
        return source

    has_marker = not writes_reward(source)
    uses_wildcards = _USES_WILDCARDS.search(source) is not None
    header = (
        f"_lorimer = __import__('runpy').run_path('{RUNTIME_FOLDER}/runtime.py')['TestFile']"
        f"({name!r}, {has_marker}, {uses_wildcards}); _lorimer_probe = _lorimer.probe"
    )

    lines = source.encode().split(b"\n")
    insertions = [_insert_before(statements[0], header), *_instrument_expressions(module)]
    test_definitions = [statement for statement in statements if _may_define_tests(statement)]
    if test_definitions:
        insertions.append(_insert_after(test_definitions[-1], "_lorimer.watch(globals())", lines))
    insertions.append(_insert_final_marker(statements, lines))
    return _apply_insertions(lines, insertions)


def strip_instrumentation(output: str) -> str:
    """Remove the inserted text from what the tests printed."""
    for pattern in (_INSERTED_STATEMENT, _EXPLAINED_CALL, _INSERTED_CALL):
        output = pattern.sub("", output)
    return output


def _skip_preamble(module: ast.Module) -> list[ast.stmt]:
    """Return a module's statements but its docstring and __future__ imports, which must come first."""
    statements = module.body[1:] if ast.get_docstring(module) is not None else module.body
    return [statement for statement in statements if not _is_future_import(statement)]


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _may_define_tests(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return statement.name.startswith("test")
    return isinstance(statement, ast.ClassDef)


def _insert_final_marker(statements: list[ast.stmt], lines: list[bytes]) -> _Insertion:
    """Mark the file's end. `unittest.main()` never returns, so the marker goes before such a call."""
    last = statements[-1]
    if not isinstance(last, ast.FunctionDef | ast.ClassDef) and _RUNS_ITS_TESTS.search(ast.unparse(last)):
        return _insert_before(last, "_lorimer.end()")
    return _insert_after(last, "_lorimer.end()", lines)


def _is_compound(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") or isinstance(statement, ast.Match)


def _insert_before(statement: ast.stmt, code: str) -> _Insertion:
    if not _is_compound(statement):
        return _Insertion(statement.lineno, statement.col_offset, f"{code}; ")
    first_line = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return _Insertion(first_line, 0, f"{code}\n")


def _insert_after(statement: ast.stmt, code: str, lines: list[bytes]) -> _Insertion:
    last_line = statement.end_lineno or statement.lineno
    if not _is_compound(statement):
        return _Insertion(last_line, statement.end_col_offset or 0, f"; {code}")
    is_next_line_empty = last_line < len(lines) and not lines[last_line]
    if is_next_line_empty:
        return _Insertion(last_line + 1, 0, f"{code};")
    return _Insertion(last_line, len(lines[last_line - 1]), f"\n{code};")


def _instrument_expressions(node: ast.AST) -> Iterator[_Insertion]:
    """Wrap each compared value in a check for wildcards, and each of the file's own exits in a marker."""
    if isinstance(node, ast.JoinedStr):
        return  # Positions inside an f-string are not reliable.
    is_exit = isinstance(node, ast.Call) and ast.unparse(node.func) in _EXITS and not node.keywords
    compared = _list_compared_values(node)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr) and child in compared:
            yield from _wrap(child, "_lorimer_probe((", f"), line={child.lineno})")
        elif isinstance(node, ast.Call) and is_exit and child in node.args[:1]:
            yield from _wrap(node.args[0], "_lorimer.end(", ")")
        else:
            yield from _instrument_expressions(child)
    if isinstance(node, ast.Call) and is_exit and not node.args:
        yield _Insertion(node.end_lineno or 0, (node.end_col_offset or 0) - 1, "_lorimer.end()")


def _list_compared_values(node: ast.AST) -> list[ast.expr]:
    """Return the values that a node compares for equality, apart from those that cannot be wildcards."""
    if isinstance(node, ast.Compare) and any(isinstance(operator, _EQUALITIES) for operator in node.ops):
        values = [node.left, *node.comparators]
    elif isinstance(node, ast.Call) and _COMPARING_CALL.search(ast.unparse(node.func)):
        values = node.args[:2]
    else:
        return []
    never_wildcards = (ast.Constant, ast.JoinedStr, ast.Starred, ast.GeneratorExp)
    return [value for value in values if not isinstance(value, never_wildcards)]


def _wrap(value: ast.expr, opening: str, closing: str) -> Iterator[_Insertion]:
    yield _Insertion(value.lineno, value.col_offset, opening)
    yield from _instrument_expressions(value)
    yield _Insertion(value.end_lineno or 0, value.end_col_offset or 0, closing)


def _apply_insertions(lines: list[bytes], insertions: list[_Insertion]) -> str:
    """Return the source with the insertions. Those at one position keep their order."""
    edited = list(lines)
    in_order = sorted(insertions, key=lambda insertion: (insertion.line, insertion.column))
    for insertion in reversed(in_order):
        line = edited[insertion.line - 1]
        edited[insertion.line - 1] = (
            line[: insertion.column] + insertion.text.encode() + line[insertion.column :]
        )
    return b"\n".join(edited).decode()
