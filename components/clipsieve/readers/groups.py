"""The patient or case that an image belongs to. A group's images must stay on one side of every split."""

import re
from collections.abc import Iterable, Sequence

from clipsieve.io.images import is_dicom
from clipsieve.io.tables import as_text
from clipsieve.readers.labels import BLANKS, whole_number
from clipsieve.settings.inputs import NO_COLUMN, Source

# What stands where an id is not known or was removed. It would join unrelated patients.
_NO_ID = re.compile(r"|none|unknown|missing|removed|-1|[-?*x]+|anon(ym(ous|i[sz]ed))?( ?(patient|id))?")
# `sub-17` is how BIDS names a person, but `sub1` and `sub_1` are as likely a subfolder or a subfigure.
_PATIENT_IN_PATH = re.compile(r"(?:^|[/\\])((?:(?:patient|subject)[-_ ]?|sub-)\d+)(?=[/\\_. -]|$)", re.IGNORECASE)
_MIMIC_PATH = re.compile(r"(?:^|[/\\])p(\d{8})[/\\]s\d{8}[/\\]")  # the patient, as in `subject_id`, and the study


def group_in(cells: Iterable[object], source: Source) -> str:
    """The columns that the settings name make one id together. Of the usual ones, the first with a value counts."""
    ids = list(map(plain_id, cells))
    if source.group_column:
        return "\n".join(ids) if ids and ids[-1] else ""
    return next(filter(None, ids), "")


def group_of(named: str, path: str, image: bytes, source: Source) -> str:
    """The id that a row or a record has `named`, else the DICOM header's, else the path's; within its scope."""
    if source.group_column == NO_COLUMN:
        return ""
    group = named or (is_dicom(image) and _group_in_header(image, source)) or _group_in_path(path)
    return f"{source.group_scope or ''}\n\n{group}" if group else ""


def _group_in_header(image: bytes, source: Source) -> str:
    from clipsieve.io.dicom import read_dicom  # pydicom is slow to import

    chosen = source.group_column or ()
    keywords: Sequence[str] = [chosen] if isinstance(chosen, str) else chosen
    try:
        header = read_dicom(image, stop_before_pixels=True)
        return group_in(map(header.get, keywords), source) or plain_id(header.get("PatientID"))
    except Exception:  # pydicom raises all kinds. The decoder meets the same fault, and reports it
        return ""


def _group_in_path(path: str) -> str:
    """A name that starts with one, as `patient00017/` and `sub-17_T1w.png` do. The innermost counts."""
    found = _PATIENT_IN_PATH.findall(path) or _MIMIC_PATH.findall(path)
    return plain_id(found[-1]) if found else ""


def plain_id(cell: object) -> str:
    """Spreadsheets and pandas turn `00017` into `17` and `17.0`, and all three are one patient."""
    text = whole_number(as_text(cell).casefold())
    if text in BLANKS or _NO_ID.fullmatch(text):
        return ""
    return text.lstrip("0") or "0" if text.isdecimal() else text
