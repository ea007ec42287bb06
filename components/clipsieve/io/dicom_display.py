"""From a DICOM frame's stored values to 8-bit tones, as its header says.

Grey values pass the standard's three steps: modality (to units such as Hounsfield's), VOI (the range of interest) and
presentation. pydicom's functions for these wrap around past the end of an 8-bit table, and leave the output range open.
"""

from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut

from clipsieve.io.dicom_frames import Frame
from clipsieve.io.images import UnreadableImage, stretch

_COLOURS = ("Red", "Green", "Blue")
_YBR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
# Their modality table leads back to the X-ray's intensity, for measuring. The window is meant for the stored values.
_ANGIOGRAPHY = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)


def displayed(frame: Frame, dataset: Dataset, index: int) -> np.ndarray:
    """H × W or H × W × 3, for the frame at `index`."""
    if frame.values.ndim == 3:
        return _true_colour(frame)
    if frame.photometric == "PALETTE COLOR":
        return _palette_colour(frame.values, dataset)
    grey = _grey(frame, dataset, index)
    palette = dataset.get("RedPaletteColorLookupTableDescriptor")
    if palette and dataset.get("PixelPresentation") in ("COLOR", "MIXED"):  # as for perfusion, over the anatomy
        is_coloured = frame.values >= palette[1]
        return np.where(is_coloured[..., None], _palette_colour(frame.values, dataset), grey[..., None])
    return grey


def _true_colour(frame: Frame) -> np.ndarray:
    values = frame.values
    if frame.photometric == "RGB":
        return (
            values if values.dtype == np.uint8 and frame.bits == 8 else stretch(values, 0, _white(values, frame.bits))
        )
    if not frame.photometric.startswith("YBR"):
        raise UnreadableImage("DICOM image in an unknown colour space")
    ybr = values.astype(np.float32) / 2 ** (frame.bits - 8) - np.array([0, 128, 128], np.float32)
    if "PARTIAL" in frame.photometric:  # television's range
        ybr = (ybr - np.array([16, 0, 0], np.float32)) * 255 / np.array([219, 224, 224], np.float32)
    return stretch(ybr @ _YBR_TO_RGB, 0, 255)


def _palette_colour(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    count, first, bits = descriptor = dataset.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in dataset:
        tables = [
            _entries(dataset[f"{name}PaletteColorLookupTableData"].value, descriptor, dataset) for name in _COLOURS
        ]
        palette = np.stack(tables, axis=1)
    else:  # pydicom expands a table of segments, but not beside grey
        segments = dataset.group_dataset(0x28)
        segments.file_meta = dataset.file_meta
        palette = apply_color_lut(first + np.arange(count or 2**16), segments)[:, :3]
    return _look_up(stretch(palette, 0, _white(palette, bits)), values, first)


def _grey(frame: Frame, dataset: Dataset, index: int) -> np.ndarray:
    is_padding = _padding(frame.values, dataset)
    values = _measured(frame.values, _for_frame(dataset, index, "PixelValueTransformationSequence"), dataset)
    of_interest = _of_interest(values, _for_frame(dataset, index, "FrameVOILUTSequence"), dataset)
    if of_interest:
        values, black, white = of_interest
    elif values is frame.values and frame.bits <= 8 and values.dtype.kind == "u" and values.max() > 1:
        black, white = 0, 2**frame.bits - 1
    else:
        real = np.isfinite(values) if is_padding is None else np.isfinite(values) & ~is_padding
        black, white = (float(values[real].min()), float(values[real].max())) if real.any() else (0, 1)
        if black == white:  # one flat tone
            black, white = 0, 2**frame.bits - 1 if frame.values.dtype.kind in "iu" else 1

    if tables := dataset.get("PresentationLUTSequence"):
        table, top = _table(tables[0], dataset)
        places = np.nan_to_num((values.astype(float) - black) / (white - black)) * (len(table) - 1)
        grey = stretch(_look_up(table, places, 0), 0, top)
    else:
        grey = stretch(values, black, white)
        # A radiograph says both, and means one inversion.
        if frame.photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
            grey = 255 - grey
    if is_padding is not None:
        grey[is_padding] = 0
    return grey


def _padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """The pixels that only fill the rectangle, as around a CT's circle."""
    kind = next((kind for kind in ("Float", "DoubleFloat") if f"{kind}PixelData" in dataset), "")
    marks = [dataset.get(f"{kind}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if not isinstance(marks[0], int | float):
        return None
    ends = np.array([mark for mark in marks if mark is not None]).astype(stored.dtype)  # −2000 is often saved as 63536
    below, above = stored < ends.min(), stored > ends.max()
    # A value in the midst of the real ones is no padding, whatever the header says: tissue would get black specks.
    return None if below.any() and above.any() else ~(below | above)


def _for_frame(dataset: Dataset, index: int, sequence: str) -> Dataset:
    """Enhanced DICOM keeps the rescaling and the window in groups, for one frame or for all."""
    groups = [*dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]]
    groups += dataset.get("SharedFunctionalGroupsSequence", [])
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), dataset)


def _measured(stored: np.ndarray, modality: Dataset, dataset: Dataset) -> np.ndarray:
    if (tables := modality.get("ModalityLUTSequence")) and dataset.get("SOPClassUID") not in _ANGIOGRAPHY:
        return _look_up(_table(tables[0], dataset)[0], stored, tables[0].LUTDescriptor[1])
    slope, intercept = _number(modality, "RescaleSlope") or 1, _number(modality, "RescaleIntercept") or 0
    return stored if (slope, intercept) == (1, 0) else stored.astype(float) * slope + intercept


def _of_interest(values: np.ndarray, voi: Dataset, dataset: Dataset) -> tuple[np.ndarray, float, float] | None:
    """Tones, with those of black and white: by the first window, else by the first look-up table."""
    centre, width = _number(voi, "WindowCenter"), _number(voi, "WindowWidth")
    if centre is not None and width is not None and width > 0:
        function, black = voi.get("VOILUTFunction"), centre - width / 2
        if function == "SIGMOID":
            return np.tanh(2 * (values.astype(float) - centre) / width), -1, 1
        # The usual function counts whole values, so it would turn a narrow window on fractions into a threshold.
        is_exact = function == "LINEAR_EXACT" or width < 1 or (width <= 2 and (values % 1).any())
        return values, black, black + (width if is_exact else max(width - 1, 1e-3))
    if tables := voi.get("VOILUTSequence"):
        table, top = _table(tables[0], dataset)
        return _look_up(table, values, tables[0].LUTDescriptor[1]), 0, top
    return None


def _number(dataset: Dataset, name: str) -> float | None:
    """The first of its values. None if it is missing, empty or no number."""
    try:
        number = float(np.array(dataset.get(name), float).ravel()[0])
    except (ValueError, IndexError):
        return None
    return number if np.isfinite(number) else None


def _table(item: Dataset, dataset: Dataset) -> tuple[np.ndarray, int]:
    """A look-up table's entries, and the one that would be white."""
    table = _entries(item.LUTData, item.LUTDescriptor, dataset)
    return table, _white(table, item.LUTDescriptor[2])


def _entries(data: Any, descriptor: list[int], dataset: Dataset) -> np.ndarray:
    """They come as numbers or as bytes. Those of 8 bits take a word each, or half of one."""
    order, count = "<" if dataset.original_encoding[1] else ">", descriptor[0] % 2**16 or 2**16
    words = (np.frombuffer(data, f"{order}u2") if isinstance(data, bytes) else np.array(data, ndmin=1)).astype("<u2")
    return (words.view(np.uint8) if descriptor[2] <= 8 and len(words) < count else words)[:count]


def _look_up(table: np.ndarray, values: np.ndarray, first: int) -> np.ndarray:
    """`first` is the value of the table's first entry. Values past either end take that end's."""
    if first >= 2**15 > values.max():  # a negative number, saved without its sign
        first -= 2**16
    return table[(np.rint(values, dtype=float) - first).clip(0, len(table) - 1).astype(np.intp)]


def _white(values: np.ndarray, bits: int) -> int:
    """The top of `bits` bits, unless the values show that the header is wrong, as with 8 or 12 bits in 16."""
    used = int(values.max()).bit_length()
    return 2 ** (bits if bits - 4 < used <= bits else max(used, min(bits, 8))) - 1
