"""Uids as a subset version holds them. One that is an image's file name, and so may name a patient, is hashed."""

import hashlib
import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

FILE_NAME = r"(?i)\.(avif|bmp|dcm|dicom|gif|ima|j2k|jp2|jpe?g|png|p[bgp]m|tiff?|webp)\b"


def public_uid(uid: str) -> str:
    """The hash is the one that stands for the uid in `subset.npy`."""
    return hashlib.sha256(uid.encode()).hexdigest()[:32] if re.search(FILE_NAME, uid, re.ASCII) else uid


def with_public_uids(table: pa.Table, columns: Collection[str] = ("uid",)) -> pa.Table:
    """Each of the columns holds uids, or lists of them."""
    for place, column in enumerate(table.schema):
        if column.name in columns:
            chunks = [_public(chunk) for chunk in table[place].chunks]
            table = table.set_column(place, column, pa.chunked_array(chunks, column.type))
    return table


def _public(uids: pa.Array) -> pa.Array:
    if pa.types.is_nested(uids.type):
        return type(uids).from_arrays(uids.offsets, _public(uids.values), uids.type)
    is_name = pc.match_substring_regex(uids, FILE_NAME).fill_null(False)
    hashes = pa.array(map(public_uid, uids.filter(is_name).to_pylist()), uids.type)
    return pc.replace_with_mask(uids, is_name, hashes)
