"""Finds and calls the user's functions, which are named as `file.py:factory` or `package.module:factory`."""

import ast
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from concap_scale.borrowed import running_users_code
from concap_scale.errors import ConcapError, InputError

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


@dataclass(frozen=True)
class Factory:
    """A user's function that builds a model or data. `location` is an absolute file or an importable module."""

    location: Path | str
    name: str

    @classmethod
    def parse(cls, spec: str) -> "Factory | None":
        """Return the factory that `spec` names, or None if it has another form. No user code runs."""
        if spec.endswith(".py"):
            raise InputError(f"{spec} is a Python file. Name the function to call in it: {spec}:FUNCTION.")
        where, _, name = spec.rpartition(":")
        if not re.fullmatch(_DOTTED, name):
            return None
        if where.endswith(".py"):
            return cls(Path(where).expanduser().absolute(), name)
        if not re.fullmatch(_DOTTED, where) or Path(where).is_file():
            return None
        if local := _find_local_file(where):
            return cls(local, name)
        top = where.partition(".")[0]
        installed = top in sys.modules or importlib.util.find_spec(top) is not None
        return cls(where, name) if installed and not Path(where).exists() else None

    def __str__(self) -> str:
        return f"{self.location}:{self.name}"

    def __call__(self, /, **arguments: Any) -> Any:
        with running_users_code, _running(self):
            return self.function()(**arguments)

    def function(self) -> Callable[..., Any]:
        """Import the user's function or class, without calling it."""
        where = self.location
        with running_users_code, _running(self):
            found: Any = _import_file(where) if isinstance(where, Path) else importlib.import_module(where)
            for part in self.name.split("."):
                if not hasattr(found, part):
                    own = [k for k, v in vars(found).items() if getattr(v, "__module__", 0) == found.__name__]
                    raise InputError(
                        f"{where} has no {self.name!r}. It defines: {', '.join(own) or 'no function or class'}."
                    )
                found = getattr(found, part)
            if not callable(found) or (hasattr(found, "state_dict") and not isinstance(found, type)):
                return lambda: found  # The name is of the array or module itself, not of a function that makes it.
            return found


def parse_hub_name(spec: object) -> str | None:
    """Return the Hugging Face name or absolute folder in `hf:NAME_OR_FOLDER`, or None for any other model."""
    if not isinstance(spec, str) or not spec.startswith("hf:"):
        return None
    name = spec.removeprefix("hf:")
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return str(folder.absolute())
    names_own_function = re.fullmatch(_DOTTED, name) and _find_local_file("hf")
    return None if names_own_function else name


def reference(spec: str | os.PathLike[str]) -> str:
    """Return the text from which a later process, in any folder, opens the same model."""
    name = parse_hub_name(spec)
    if name is not None:
        return f"hf:{name}"
    return str(Factory.parse(os.fspath(spec)) or Path(spec).expanduser().absolute())


def parse_model_args(texts: Iterable[str]) -> dict[str, Any]:
    """Read `NAME=VALUE` texts. A value is a Python literal, true or false, or else plain text. No code is run."""
    arguments: dict[str, Any] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise InputError(f"--model-arg takes NAME=VALUE, such as width=64, not {text!r}.")
        if name in arguments:
            raise InputError(f"--model-arg gives {name} twice. Give it once.")
        try:
            arguments[name] = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError):
            if value.startswith(("[", "(", "{", "'", '"')):
                raise InputError(
                    f"--model-arg {text} is not a Python literal. Close its brackets, and put quotes around words."
                ) from None
            arguments[name] = {"true": True, "false": False}.get(value, value)
    return arguments


def _find_local_file(module: str) -> Path | None:
    """Return the file of a module in the working directory. A run records it, so as to resume from any folder."""
    base = Path.cwd().joinpath(*module.split("."))
    return next((p for p in (base.with_suffix(".py"), base / "__init__.py") if p.is_file()), None)


def _find_package_root(file: Path) -> Path:
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


@contextmanager
def _running(factory: Factory) -> Iterator[None]:
    """Let a file import its siblings and the package that it is part of, and blame any failure on the factory."""
    location = factory.location
    folders = [str(location.parent), str(_find_package_root(location))] if isinstance(location, Path) else []
    sys.path[:0] = folders
    try:
        yield
    except (ConcapError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{factory} failed with {type(error).__name__}: {error}. It must import cleanly (keep a script's "
            "work under `if __name__ == '__main__':`) and run with no arguments but those of --model-arg."
        ) from error
    finally:
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise InputError(f"{file} does not exist. Check the path before the colon.")
    source = file.read_bytes()
    # The name depends on path and content, so two projects' model.py stay apart and an edited file is read again.
    name = f"_concap_{xxhash.xxh3_64_hexdigest(bytes(file) + source)}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(file)
        module.__package__ = ".".join(file.parent.relative_to(_find_package_root(file)).parts)
        sys.modules[name] = module
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
