"""What the flags for shapes ask of a build and of a run."""

import fnmatch
import glob
import warnings
from collections.abc import Collection, Mapping
from typing import TypeVar

from camshaft.cli.trtexec.request import Request, Shapes
from camshaft.cli.trtexec.values import Dimensions, WrongCall
from camshaft.errors import OptionError

T = TypeVar("T")
Declared = Mapping[str, tuple[object, ...]]  # the inputs' shapes; a dimension that is no int is open
Range = tuple[Dimensions, Dimensions, Dimensions]


def as_glob(pattern: str) -> str:
    """trtexec's only wildcard is `*`."""
    return "*".join(map(glob.escape, pattern.split("*")))


def matched(given: Mapping[str, T], names: Collection[str], flag: str, kind: str = "input") -> dict[str, T]:
    """For each name, the value of that very name, or else of the last pattern that it matches."""
    found: dict[str, T] = {}
    for pattern, value in given.items():
        matching = [pattern] if pattern in names else [x for x in names if fnmatch.fnmatchcase(x, as_glob(pattern))]
        if not matching:
            listed = "`camshaft inspect` lists them" if kind == "layer" else f"its {kind}s are {_quoted(names)}"
            raise OptionError(f"{flag}: the model has no {kind} {pattern!r}; {listed}")
        found |= dict.fromkeys(matching, value)
    return found | {name: value for name, value in given.items() if name in names}


def _quoted(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def ranges_to_build(request: Request, declared: Declared) -> dict[str, Range]:
    """An input that no flag speaks of stays as open as the model has it."""
    ranges: dict[str, Range] = {}
    if largest := max(request.batch, request.max_batch):
        sizes = 1 if request.max_batch else largest, request.batch or largest, largest
        low, usual, high = (_batched(declared, size) for size in sizes)
        ranges = {name: (low[name], usual[name], high[name]) for name in usual}
    ranges |= {name: (shape,) * 3 for name, shape in matched(request.shapes, declared, "--shapes").items()}
    return ranges | _profiles_together(request, declared)


def shapes_to_run(request: Request, declared: Declared) -> Shapes:
    batched = _batched(declared, request.batch) if request.batch else {}
    given = batched | matched(request.shapes, declared, "--shapes")
    if request.batch and not any(shape[:1] == (request.batch,) for shape in [*given.values(), *declared.values()]):
        warnings.warn(f"--batch={request.batch} is ignored: it needs an input with only its batch open", stacklevel=1)
    return given


def _batched(declared: Declared, batch: int) -> Shapes:
    """The inputs that leave their first dimension open, and no other."""
    fixed = {name: tuple(size for size in shape[1:] if isinstance(size, int)) for name, shape in declared.items()}
    return {
        name: (batch, *fixed[name])
        for name, shape in declared.items()
        if shape and not isinstance(shape[0], int) and fixed[name] == shape[1:]
    }


def _profiles_together(request: Request, declared: Declared) -> dict[str, Range]:
    """An engine has one range, which covers them all."""
    numbers = {*request.min_shapes, *request.opt_shapes, *request.max_shapes}
    if request.use_profile not in (numbers or {0}):
        raise WrongCall(f"there is no profile {request.use_profile}; define it, or choose another with --useProfile")
    together: dict[str, Range] = {}
    for number in sorted(numbers, key=lambda number: number != request.use_profile):
        for name, (low, usual, high) in _profile(request, number, declared).items():
            lowest, usual, highest = together.get(name, (low, usual, high))
            if len(low) != len(lowest):
                raise WrongCall(f"the profiles give {name!r} different numbers of dimensions")
            together[name] = tuple(map(min, lowest, low)), usual, tuple(map(max, highest, high))
    return together


def _profile(request: Request, number: int, declared: Declared) -> dict[str, Range]:
    flags = {"--minShapes": request.min_shapes, "--optShapes": request.opt_shapes, "--maxShapes": request.max_shapes}
    low, usual, high = (matched(given.get(number, {}), declared, flag) for flag, given in flags.items())
    ranges = {}
    for name in low | usual | high:
        if name not in usual or (name in low) != (name in high):
            raise WrongCall(f"{name!r} needs --minShapes, --optShapes and --maxShapes together, or --optShapes alone")
        ranges[name] = three = low.get(name, usual[name]), usual[name], high.get(name, usual[name])
        if len(set(map(len, three))) > 1 or not all(a <= b <= c for a, b, c in zip(*three, strict=True)):
            raise WrongCall(f"each dimension of {name!r} must have --minShapes <= --optShapes <= --maxShapes")
    return ranges
