"""Call stacks as plain records, and whose code each frame is."""

import os
import sys
from collections.abc import Container, Iterator
from opcode import opname
from types import FrameType
from typing import NamedTuple

from cuda_init_guard._system.installed import split_installed


class Frame(NamedTuple):
    """One step of a call stack. `line` is 0 where only the file is known."""

    file: str
    line: int
    function: str
    module: str
    qualname: str = ""  # `function` with its class.
    is_class_body: bool = False
    imports: bool = False  # It is at an import statement, or at the use of a lazy import.


Stack = list[Frame]  # Outermost first.

USER, LIBRARY, TORCH, STDLIB, GUARD = "user", "library", "torch", "stdlib", "guard"
MAIN_MODULES = ("__main__", "__mp_main__")

GUARD_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB_FOLDER = os.path.dirname(os.__file__) + os.sep
_SCRIPTS_FOLDER = os.path.dirname(sys.executable or "")
_PACKAGE_ORIGINS = {"torch": TORCH, "wrapt": GUARD, "pytest_cuda_init_guard": GUARD}
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_IMPORTING = ("IMPORT_", "LOAD_") if sys.version_info >= (3, 15) else ("IMPORT_",)
_IS_FUNCTION = 1  # inspect.CO_OPTIMIZED
_origins: dict[tuple[str, str], str] = {}


def capture(frame: FrameType | None = None) -> Stack:
    """The stack of `frame`, by default the caller's, without the guard's own frames."""
    stack: Stack = []
    frame = frame or sys._getframe(1)
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(GUARD_FOLDER):
            # From Python 3.12 on, a comprehension has no frame of its own.
            named = frame.f_back if code.co_name in _COMPREHENSIONS and frame.f_back else frame
            function, qualname = named.f_code.co_name, _qualname(named)
            module = str(frame.f_globals.get("__name__", ""))
            is_class = not named.f_code.co_flags & _IS_FUNCTION and function != "<module>"
            line = frame.f_lineno or 0
            imports = bool(stack) and is_import_machinery(stack[-1]) and _is_at_import(frame)
            stack.append(Frame(_file(frame), line, function, module, qualname, is_class, imports))
        frame = frame.f_back
    stack.reverse()
    return stack


def _is_at_import(frame: FrameType) -> bool:
    return opname[frame.f_code.co_code[frame.f_lasti]].startswith(_IMPORTING)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def _file(frame: FrameType) -> str:
    """cloudpickle takes the file's name out of the code that it sends, and leaves `__file__`."""
    file = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__") or file) if file == "<dynamic-code>" else file


def _qualname(frame: FrameType) -> str:
    code = frame.f_code
    if sys.version_info >= (3, 11):
        return code.co_qualname
    # Before that, a method is known by its first argument.
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        member = vars(base).get(code.co_name)
        if getattr(getattr(member, "__func__", member), "__code__", None) is code:
            return f"{base.__qualname__}.{code.co_name}"
    return code.co_name


def origin(frame: Frame) -> str:
    key = frame.file, frame.module
    return _origins.get(key) or _origins.setdefault(key, _classify(*key))


def _classify(file: str, module: str) -> str:
    installed = split_installed(file, module)[1]
    package = (installed.split(os.sep)[0] if installed else module).partition(".")[0]
    if package in _PACKAGE_ORIGINS:
        return _PACKAGE_ORIGINS[package]
    if installed or os.path.dirname(file) == _SCRIPTS_FOLDER:  # bin/pytest is not the user's.
        return LIBRARY
    generated = file.startswith("<") and module not in MAIN_MODULES
    return STDLIB if generated or file.startswith((_STDLIB_FOLDER, "<frozen ")) else USER


def is_import_machinery(frame: Frame) -> bool:
    return frame.file.startswith("<frozen importlib._bootstrap")


def is_importing(stack: Stack) -> bool:
    """An import is under way, and no function of torch's started it."""
    caller = None
    for frame in stack:
        if is_import_machinery(frame):
            return not (caller and origin(caller) == TORCH and caller.function != "<module>")
        if origin(frame) not in (STDLIB, GUARD):
            caller = frame
    return False


def running_module(stack: Stack, traced_files: Container[str]) -> Stack:
    """Imports are probed at both ends, so an unseen start was in the innermost module's code."""
    for index in range(len(stack) - 1, -1, -1):
        frame = stack[index]
        if frame.file in traced_files:  # Each line of it is probed, so this is the line.
            return stack[: index + 1]
        if frame.function == "<module>":
            return [*stack[:index], frame._replace(line=0)]
    return [frame._replace(line=0) for frame in stack]


def culprit_index(stack: Stack, see_through: tuple[str, ...] = ()) -> int:
    """The innermost frame outside torch, the standard library and the guard.

    Failing that, the torch module being imported, and failing that the innermost frame.
    """
    inward = range(len(stack) - 1, -1, -1)
    for index in inward:
        if origin(stack[index]) in (USER, LIBRARY) and stack[index].module not in see_through:
            return index
    importing = (i for i in inward if origin(stack[i]) == TORCH and stack[i].function == "<module>")
    return next(importing, len(stack) - 1)


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")
