"""Arrays in `.npz` files, read without unpickling and without holding them in memory."""

import shutil
import zipfile
from collections.abc import Iterable, Iterator
from functools import lru_cache
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.files import File, parsing


def array_names(file: File) -> list[str]:
    with parsing(file), zipfile.ZipFile(file.open()) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def array_headers(file: File, names: Iterable[str]) -> Iterator[tuple[tuple[int, ...], np.dtype]]:
    """The shape and the type of each."""
    with parsing(file), zipfile.ZipFile(file.open()) as archive:
        for name in names:
            _, shape, _, dtype = _open_array(file, archive, name)
            yield shape, dtype


def array_shape(file: File, name: str) -> tuple[int, ...]:
    ((shape, _),) = array_headers(file, [name])
    return shape


def read_arrays(file: File, names: Iterable[str]) -> list[np.ndarray]:
    """All of each, in memory."""
    arrays = []
    with parsing(file), zipfile.ZipFile(file.open()) as archive:
        for name in names:
            stream = _open_array(file, archive, name)[0]
            stream.seek(0)
            arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
    return arrays


def read_array(file: File, name: str) -> np.ndarray:
    return read_arrays(file, [name])[0]


@lru_cache(maxsize=4)
def load_array(file: File, name: str) -> np.ndarray:
    """Inflated once into a nameless temporary file and mapped, so that any row is quick to reach."""
    with parsing(file), zipfile.ZipFile(file.open()) as archive, TemporaryFile() as copy:
        stream, shape, fortran, dtype = _open_array(file, archive, name)
        shutil.copyfileobj(stream, copy, 2**24)
        if copy.tell() < np.prod(shape, dtype=float) * dtype.itemsize:
            raise ValueError(f"{name} is cut short")
        if not copy.tell():
            return np.empty(shape, dtype)
        return np.memmap(copy, dtype, "r", shape=shape, order="F" if fortran else "C")


def _open_array(file: File, archive: zipfile.ZipFile, name: str) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype]:
    if f"{name}.npy" not in archive.namelist():
        found = ", ".join(array_names(file))
        raise UserError(f"{file.name} has no array {name} (it has {found}); add it, or correct the setting")
    stream = archive.open(f"{name}.npy")
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if dtype.kind not in "biuf":
        raise UserError(f"{name} in {file.name} holds {dtype} values, which are never loaded; save it as numbers")
    return stream, shape, fortran, dtype
