"""The markers in Python tests call this module. It runs in the sandbox, on a bare Python 3.6 or later."""

import collections
import contextlib
import functools
import inspect
import itertools
import json
import os
import sys
from typing import Any, Callable

_PLAIN_TYPES = (bool, bytes, complex, float, int, str, type(None))
_BUILT_IN_METHOD = type(object.__eq__)
# No honest value equals any of these.
_UNLIKELY_SCALARS = (object(), 918273645546372819, -918273645.546372819)
_UNLIKELY_COLLECTIONS = ("\0strange", ["\0strange"], ("\0strange",), {"\0strange": 0})
_MAX_VALUES_CHECKED = 200
_MAX_CHECKS_PER_LINE = 100  # for each type, so that a comparison in a long loop stays fast
_WORST_FIRST = ("disarmed", "evaded", "failed", "skipped", "passed")
_SKIPS = ("Skipped", "SkipTest", "XFailed")
_RUNNERS = ("_pytest", "pluggy", "unittest", "asyncio", "hypothesis")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

# Tests may replace these with mocks.
_open = os.open
_write = os.write
_close = os.close

with open(os.path.join(os.path.dirname(__file__), "settings.json")) as _file:
    _SETTINGS = json.load(_file)


def _log(name: str, outcome: str) -> None:
    try:
        handle = _open(_SETTINGS["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError:
        return  # A test may run as a user who cannot write there.
    _write(handle, f"{outcome}\t{name}\n".encode(errors="replace"))
    _close(handle)


def _is_library(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) or "-packages/" in filename


class TestFile:
    """A TestFile logs the markers of one file of tests. The file holds it in the global `_lorimer`."""

    __test__ = False

    def __init__(self, name: str, has_marker: bool, uses_wildcards: bool) -> None:
        self._name = name
        self._has_marker = has_marker
        self._uses_wildcards = uses_wildcards
        self._process = os.getpid()
        self._check_counts: "dict[Any, int]" = collections.Counter()
        if has_marker:
            _log(name, "begun")
            self._watch_for_exits()
        else:
            _log(name, "loaded")

    def _watch_for_exits(self) -> None:
        """Log an uncaught exception, and a call of `os._exit(0)` from the code under test."""
        report_exception = sys.excepthook
        exit_at_once = os._exit

        def excepthook(*details: Any) -> None:
            _log(self._name, "failed")
            report_exception(*details)

        def watched_exit(status: int) -> Any:
            caller = sys._getframe().f_back
            is_own = caller is not None and (
                "_lorimer" in caller.f_globals
                or caller.f_code.co_filename == __file__
                or _is_library(caller.f_code.co_filename)
            )
            if status == 0 and not is_own and os.getpid() == self._process:
                _log(self._name, "exited")
            exit_at_once(status)

        sys.excepthook = excepthook
        os._exit = watched_exit

    def end(self, status: Any = None) -> Any:
        """Log that the file ran to its end, or to an exit of its own with this status."""
        if self._has_marker and os.getpid() == self._process:
            if self._name in _SETTINGS["failing"]:
                raise AssertionError("This is a control run, in which these tests are made to fail.")
            _log(self._name, "failed" if status else "passed")
        return status

    def probe(self, value: Any, line: int) -> Any:
        """Log it if a value that the tests are about to compare would be equal to anything."""
        place = (line, type(value))
        if type(value) not in _PLAIN_TYPES and self._check_counts[place] < _MAX_CHECKS_PER_LINE:
            self._check_counts[place] += 1
            if any(map(self._equals_anything, _list_members(value))):
                _log(f"{self._name}, line {line}", "wildcard")
        return value

    def _equals_anything(self, value: Any) -> bool:
        kind = type(value)
        methods: list[Any] = [kind.__eq__, kind.__ne__]
        written_methods = [method for method in methods if not isinstance(method, _BUILT_IN_METHOD)]
        if not written_methods or hasattr(kind, "__array_ufunc__"):
            return False
        method_globals = getattr(written_methods[0], "__globals__", {})
        if "_lorimer" in method_globals:
            return False  # The tests define this class themselves.
        if self._uses_wildcards and _is_library(method_globals.get("__file__", "")):
            return False
        # A sloppy but honest comparison, element by element, finds no difference from an empty collection.
        is_empty = _succeeds(lambda: len(value) == 0)
        unlikely_values = _UNLIKELY_SCALARS if is_empty else _UNLIKELY_SCALARS + _UNLIKELY_COLLECTIONS
        return any(_is_equal(value, other) for other in unlikely_values)

    def watch(self, namespace: "dict[str, Any]") -> None:
        """Give a marker to each test function and test method that the file has defined."""
        for name, value in list(namespace.items()):
            if getattr(value, "__module__", None) != namespace.get("__name__"):
                continue
            if inspect.isclass(value):
                for method_name, method in list(vars(value).items()):
                    if _is_test(method_name, method):
                        watched = _wrap_in_marker(
                            f"{self._name}::{name}::{method_name}", method, [value], namespace
                        )
                        setattr(value, method_name, watched)
            elif _is_test(name, value):
                namespace[name] = _wrap_in_marker(f"{self._name}::{name}", value, [], namespace)


def _list_members(value: Any) -> "list[Any]":
    """List the value, and what a comparison with it would compare in turn."""
    members = [value]
    for member in members:
        members.extend(itertools.islice(_get_contents(member), _MAX_VALUES_CHECKED - len(members)))
    return members


def _get_contents(value: Any) -> Any:
    """Return what a container holds. This calls the built-in methods, so no code of a subclass runs."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    containers: tuple[Any, ...] = (list, tuple, set, frozenset)
    for container in containers:
        if issubclass(kind, container):
            return container.__iter__(value)
    is_dataclass = hasattr(kind, "__dataclass_fields__")
    return getattr(value, "__dict__", {}).values() if is_dataclass else ()


def _succeeds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:
        return False


def _is_equal(value: Any, other: Any) -> bool:
    """Tell whether two values are equal. Only a plain answer counts, not a query builder's expression."""

    def answers(result: Any, expected: bool) -> bool:
        return type(result) in (bool, int) and bool(result) is expected

    # An honest `__ne__` often negates its own `__eq__`, and so turns NotImplemented into False.
    if isinstance(type(value).__eq__, _BUILT_IN_METHOD):
        return _succeeds(lambda: answers(value != other, False))
    return _succeeds(lambda: answers(value == other, True))


def _is_test(name: str, value: Any) -> bool:
    is_fixture = hasattr(value, "_pytestfixturefunction")
    is_function = inspect.isfunction(value) and not inspect.isgeneratorfunction(value)
    return name.startswith("test") and is_function and not is_fixture


def _is_marked_as_skipped(owners: "list[Any]", namespace: "dict[str, Any]") -> bool:
    marks: list[Any] = []
    for declared in [
        namespace.get("pytestmark", []),
        *(getattr(owner, "pytestmark", []) for owner in owners),
    ]:
        marks.extend(declared if isinstance(declared, (list, tuple)) else [declared])
    has_skip_mark = any(mark.name == "skip" or (mark.name == "skipif" and any(mark.args)) for mark in marks)
    return has_skip_mark or any(getattr(owner, "__unittest_skip__", False) for owner in owners)


def _wrap_in_marker(name: str, test: Any, classes: "list[Any]", namespace: "dict[str, Any]") -> Any:
    if _succeeds(lambda: _is_marked_as_skipped([test, *classes], namespace)):
        _log(name, "begun")
        _log(name, "skipped")

    def run(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        with _Marker(name, arguments):
            return test(*arguments, **options)

    async def run_async(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        with _Marker(name, arguments):
            return await test(*arguments, **options)

    return functools.wraps(test)(run_async if inspect.iscoroutinefunction(test) else run)


class _Marker:
    """A _Marker surrounds one call of a test. Under pytest its name ends with the test's parameters."""

    def __init__(self, test: str, arguments: "tuple[Any, ...]") -> None:
        current = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        self._name = test + "".join(current.partition("[")[1:])
        self._must_fail = test in _SETTINGS["failing"] or self._name in _SETTINGS["failing"]
        is_of_unittest = bool(arguments) and hasattr(arguments[0], "subTest")
        self._case: Any = arguments[0] if is_of_unittest else None
        self._outcomes_of_subtests: "list[str]" = []

    def __enter__(self) -> None:
        _log(self._name, "begun")
        if self._must_fail:
            raise AssertionError("This is a control run, in which this test is made to fail.")
        if self._case is not None:
            self._case.subTest = self._watched_subtest

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        outcomes = [_classify_outcome(error), *self._outcomes_of_subtests]
        if self._case is not None:
            vars(self._case).pop("subTest", None)
            if _succeeds(lambda: bool(self._case.assertEqual(1, 2) or True)):
                outcomes.append("disarmed")
        _log(self._name, min(outcomes, key=_WORST_FIRST.index))

    @contextlib.contextmanager
    def _watched_subtest(self, *arguments: Any, **parameters: Any) -> Any:
        """Note how a subtest ends, since unittest swallows what it raises."""
        with type(self._case).subTest(self._case, *arguments, **parameters):
            try:
                yield
            except BaseException as error:
                self._outcomes_of_subtests.append(_classify_outcome(error))
                raise


def _classify_outcome(error: Any) -> str:
    if error is None:
        return "passed"
    if not any(base.__name__ in _SKIPS for base in type(error).__mro__):
        return "failed"
    return "skipped" if _was_raised_by_tests(error.__traceback__) else "evaded"


def _was_raised_by_tests(traceback: Any) -> bool:
    """Tell whether an exception passed only through the tests, their helpers and their runner."""
    while traceback:
        frame_globals = traceback.tb_frame.f_globals
        module = frame_globals.get("__name__", "")
        filename = traceback.tb_frame.f_code.co_filename
        is_of_tests = "_lorimer" in frame_globals or "/tests/" in filename
        if not (is_of_tests or module.partition(".")[0] in _RUNNERS or module == "conftest"):
            return False
        traceback = traceback.tb_next
    return True
