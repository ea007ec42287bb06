"""Finding values among others. `np.isin` and `np.intersect1d` sort both sides together, at 100 bytes a value."""

import numpy as np

NOWHERE = -1
VALUES_AT_ONCE = 2**20


def first_places(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each of `values`, the first place in `among` that has it, or NOWHERE."""
    places, order = np.full(len(values), NOWHERE), np.argsort(among, kind="stable")
    rising = among[order]
    for start in range(0, len(values) if len(among) else 0, VALUES_AT_ONCE):
        part = slice(start, start + VALUES_AT_ONCE)
        nearest = rising.searchsorted(values[part]).clip(max=len(among) - 1)
        places[part] = np.where(rising[nearest] == values[part], order[nearest], NOWHERE)
    return places
