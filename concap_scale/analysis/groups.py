"""Which runs are replicates of one another."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from concap_scale.errors import InputError

Groups = Sequence[str] | Mapping[str, str]


def members(groups: Sequence[str]) -> dict[str, list[int]]:
    """List the positions that each group holds, with the groups in the order of their first appearance."""
    return {group: [i for i, other in enumerate(groups) if other == group] for group in groups}


def has_wildcard(text: str) -> bool:
    return not set("*?[").isdisjoint(text)


def _matching(glob: str, names: Sequence[str], paths: Sequence[Path]) -> list[int]:
    """The runs whose name, or the end of whose path, matches."""
    glob = Path(glob).as_posix().removesuffix(".zarr")
    depth = len(Path(glob).parts)
    endings = [Path(*path.parts[-depth:]).as_posix().removesuffix(".zarr") for path in paths]
    return [i for i, forms in enumerate(zip(names, endings, strict=True)) if any(fnmatchcase(f, glob) for f in forms)]


def _named_glob(text: str, names: Sequence[str], paths: Sequence[Path]) -> tuple[str, str]:
    """Read `NAME=GLOB`, or a bare glob, which names its group. A run's own name may hold an equals sign."""
    name, equals, glob = text.partition("=")
    return (
        (name, glob)
        if equals and not _matching(text, names, paths)
        else (Path(text).name if Path(text).is_absolute() else text, text)
    )


def groups_of(
    given: Groups | None, names: Sequence[str], paths: Sequence[Path], flag: str = "--group"
) -> tuple[str, ...] | None:
    """Each run's group, from globs that match every run once, or else from a name for each run."""
    if given is None:
        return None
    texts = (given,) if isinstance(given, str) else tuple(map(str, given))
    one_each = len(texts) == len(names) and not isinstance(given, Mapping)
    if one_each and not any(map(has_wildcard, texts)):
        return texts
    globs = given.items() if isinstance(given, Mapping) else [_named_glob(text, names, paths) for text in texts]
    found: list[set[str]] = [set() for _ in names]
    problems = []
    for group, glob in globs:
        matches = _matching(glob, names, paths)
        if not matches:
            problems.append(f"{glob!r} matches no run")
        for position in matches:
            found[position].add(group)
    problems += [f"{name} is in {len(own)} groups" for name, own in zip(names, found, strict=True) if len(own) != 1]
    if not problems:
        return tuple(own.pop() for own in found)
    if one_each:
        return texts
    raise InputError(
        f"Found {len(texts)} of {flag} for {len(names)} runs, and as globs they do not fit: {'; '.join(problems[:4])}. "
        f"Give one for each run, in their order, or globs that match each run once, as in {flag} 'wide=wide*'."
    )


def check_pairing(groups: Sequence[str] | None) -> None:
    sizes = {group: len(rows) for group, rows in members(groups or ()).items()}
    if len(sizes) < 2:
        raise InputError("--paired needs two groups or more. Give --group once for each run.")
    if len(set(sizes.values())) > 1:
        raise InputError(
            "--paired matches each group's first run with the others' first, and so on, but the groups have "
            f"{', '.join(f'{size} ({group})' for group, size in sizes.items())} runs. Make them equal, or leave it out."
        )
