"""Reads the user's own inputs, in the forms that people have them."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortweld.checking.feeds import Array, Feed, real_types, required_inputs
from ortweld.errors import ModelError, OptionError, first_cause
from ortweld.rewriter.files import PathLike, validation, weights

Source: TypeAlias = PathLike | Mapping[str, Any]
Inputs: TypeAlias = Source | Sequence[Source]
_ONE_ARRAY = (".npy", ".pb")
_NUMBERED = re.compile(r"(?:input|arr)_(\d+)", re.IGNORECASE)
_READ_ERRORS = (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error)


def read_feeds(inputs: Inputs, model: ir.Model, pinned: Feed, notes: list[str]) -> list[Feed]:
    """One feed for each data set. `pinned` are inputs of the original that `model` has lost."""
    is_one = isinstance(inputs, str | os.PathLike | Mapping)
    reader = _Reader(model, pinned)
    for source in [inputs] if is_one else inputs:  # type: ignore[union-attr]
        reader.add(source)  # type: ignore[arg-type]
    if not reader.data_sets:
        raise OptionError("no inputs were given")
    feeds = [reader.checked(given) for given in reader.data_sets]
    if reader.spare:
        names = ", ".join(map(repr, sorted(reader.spare)))
        notes.append(f"the model takes no {names} as an input, so that data was not used")
    return feeds


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except (*_READ_ERRORS, DecodeError, ModelError) as error:
        raise OptionError(f"cannot read {str(path)!r}: {first_cause(error)}") from error


class _Reader:
    def __init__(self, model: ir.Model, pinned: Feed) -> None:
        self._inputs = {value.name or "": value for value in model.graph.inputs}
        self._required = list(required_inputs(model))
        self._types, self._pinned = real_types(model), pinned
        self._loose: dict[str, Any] | None = None
        """The data set that files of one array are being gathered into."""
        self.data_sets: list[dict[str, Any]] = []
        self.spare: set[str] = set()

    def add(self, source: Source) -> None:
        if isinstance(source, Mapping):
            self.data_sets.append(dict(source))
            return
        name, path = self._split(source)
        with _reading(path):
            if name is None and path.is_dir():
                self._add_folder(path)
            elif name is not None or path.suffix.lower() in _ONE_ARRAY:
                self._add_array(path, name)
            else:
                self.data_sets.append(self._read_archive(path))

    def _split(self, source: PathLike) -> tuple[str | None, Path]:
        """NAME=PATH, unless a file has that very name."""
        name, sign, rest = os.fspath(source).partition("=")
        if not sign or os.path.lexists(source):
            return None, Path(source)
        if not self._takes(name):
            raise OptionError(f"the model has no input {name!r}, only {list(self._inputs)}")
        return name, Path(rest)

    def _takes(self, name: str) -> bool:
        return name in self._inputs or name in self._pinned

    def _input_for(self, *labels: str) -> str | None:
        """By name, or else by a number such as input_0's. A pin has shifted the numbers."""
        if name := next(filter(self._takes, labels), None):
            return name
        for match in filter(None, map(_NUMBERED.fullmatch, () if self._pinned else labels)):
            if int(match[1]) < len(self._required):
                return self._required[int(match[1])]
        return None

    def _add_folder(self, folder: Path) -> None:
        entries = sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name))
        inner = [e for e in entries if e.is_dir() and e.name.lower().startswith("test_data_set")]
        inner += (entry for entry in entries if entry.suffix.lower() == ".npz")
        for path in inner:
            self.add(path)
        if inner:
            return
        given = {}
        for path in entries:
            is_result = path.name.lower().startswith("output_") and not self._takes(path.stem)
            if path.suffix.lower() in _ONE_ARRAY and not is_result and path.name[0] != ".":
                with _reading(path):
                    label, content = self._read_array(path, self._input_for(path.stem))
                given[self._input_for(label, path.stem) or path.stem] = content
        if not given:
            raise OptionError(f"{str(folder)!r} holds no .npz, .npy, .pb or test_data_set folder")
        self.data_sets.append(given)

    def _add_array(self, path: Path, name: str | None) -> None:
        only = self._required[0] if len(self._required) == 1 else None
        label, content = self._read_array(path, name or self._input_for(path.stem) or only)
        name = name or self._input_for(label, path.stem) or only
        if name is None:
            raise OptionError(
                f"which of the inputs {self._required} is {str(path)!r}? Write NAME={path.name}"
            )
        if self._loose is None or name in self._loose:
            self._loose = {}
            self.data_sets.append(self._loose)
        self._loose[name] = content

    def _read_archive(self, path: Path) -> dict[str, Any]:
        if path.is_file() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
            raise OptionError(f"{str(path)!r} is not an .npz, .npy or .pb file, or a folder")
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            names = {key: self._input_for(key) for key in archive}
            if len(names) == len(self._required) == 1:
                names = {key: name or self._required[0] for key, name in names.items()}
            # Spare arrays are not read, so they may be of any kind.
            named = {key: archive[key] for key in archive if self._takes(key)}
            others = {n or key: n and archive[key] for key, n in names.items() if key not in named}
            return others | named

    def _read_array(self, path: Path, likely: str | None) -> tuple[str, Any]:
        """The name that the file gives it, if any, and the array."""
        if path.suffix.lower() != ".pb":
            with path.open("rb") as stream:
                return "", np.lib.format.read_array(stream)
        value = self._inputs.get(likely or "")
        if value is not None and isinstance(value.type, ir.SequenceType):
            sequence = onnx.SequenceProto.FromString(path.read_bytes())
            return str(sequence.name), list(map(_to_array, sequence.tensor_values))
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return str(tensor.name), _to_array(tensor)

    def checked(self, given: dict[str, Any]) -> Feed:
        if missing := [name for name in self._required if name not in given]:
            raise OptionError(f"the inputs lack {missing[0]!r}: they have {sorted(given)}")
        for name, value in self._pinned.items():
            found = _as_type(name, np.asarray(given.get(name, value)), value.dtype)
            if not np.array_equal(found.ravel(), value.ravel()):
                raise OptionError(f"the input {name!r} must be {value.tolist()}, as pinned")
        self.spare |= {name for name in given if not self._takes(name)}
        return {name: self._converted(name, given[name]) for name in self._inputs if name in given}

    def _converted(self, name: str, given: Any) -> Any:
        kind = self._inputs[name].type
        if isinstance(kind, ir.SequenceType) and kind.dtype:
            return [_as_type(name, np.asarray(each), kind.dtype.numpy()) for each in given]
        return _as_type(name, np.asarray(given), self._types.get(name))


def _to_array(tensor: onnx.TensorProto) -> Array:
    if weights.is_external(tensor):
        raise ValueError("its data is in another file")
    validation.check_inline_tensor(tensor)
    return onnx.numpy_helper.to_array(tensor)


def _as_type(name: str, array: Array, dtype: np.dtype[Any] | None) -> Array:
    """Floats are rounded. Any other number has to keep its value."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is None or array.dtype == dtype:
        return array
    if dtype.kind == "O":
        return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    is_narrow = dtype.type.__module__ == "ml_dtypes"
    if is_narrow and array.dtype.kind in "uV" and array.itemsize == dtype.itemsize:
        return array.view(dtype)  # NumPy's files cannot name these types, so they hold the bits
    is_float = is_narrow or dtype.kind == "f"
    if array.dtype.kind not in ("biuf" if is_float else "biu"):
        raise OptionError(f"the input {name!r} must be {dtype.name}, not {array.dtype.name}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        kept = np.isfinite(result) | ~np.isfinite(array) if is_float else result == array
    if not np.all(kept):
        raise OptionError(
            f"the input {name!r} is {dtype.name}, which cannot hold {array[~kept][0]}"
        )
    return result
