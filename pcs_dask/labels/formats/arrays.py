"""Labels in an `.npy` file, which join by order."""

from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.errors import InputError
from pcs_dask.labels.matrix import POSITIVE, LabelMatrix
from pcs_dask.labels.model import LabelKind, Labels, to_signs, validate_concept_count
from pcs_dask.labels.tables.model import format_cell
from pcs_dask.labels.tables.values import find_missing_values
from pcs_dask.options.labels import LabelOptions
from pcs_dask.sources.vectors.formats.numpy_files import convert_to_text, read_npy
from pcs_dask.storage.location import Location


def read_array_labels(location: Location, options: LabelOptions) -> Labels:
    """Read a vector of classes or a matrix of indicators."""
    array = read_npy(location)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim == 2:
        return _read_indicators(location, array, options)
    if array.ndim != 1 or not len(array) or (array.dtype.kind == "f" and (array[~np.isnan(array)] % 1 != 0).any()):
        raise InputError(f"{location} is neither a vector of classes nor a matrix of 1, 0 and -1.")
    classes = list(map(format_cell, array.tolist())) if array.dtype.kind == "f" else convert_to_text(array, location)
    missing = find_missing_values(set(classes), location, options) | {""}
    is_known = np.array([name not in missing for name in classes])
    concepts = [name for name in classes if name not in missing]
    labels = Labels.from_cells(
        location, list(map(str, range(len(concepts)))), concepts, POSITIVE, {}, LabelKind.CLASSES
    )
    return replace(labels, description="a vector of classes").take_rows(np.where(is_known, is_known.cumsum() - 1, -1))


def _read_indicators(location: Location, array: Array, options: LabelOptions) -> Labels:
    """Beside -1, 0 is unknown by default, as in `Labels.values`."""
    validate_concept_count(location, array.shape[1])
    signs = to_signs(array, location)
    if options.negative_value == 0:
        signs = (array == 1).astype(np.int8) - (array == 0)
    concepts = list(map(str, range(array.shape[1])))
    return Labels(str(location), None, concepts, LabelMatrix.from_dense(signs), description="a matrix of indicators")
