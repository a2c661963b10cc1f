"""The files in mxnet/ were written by MXNet 1.9.1, through the script there."""

import struct
from pathlib import Path

import numpy as np
import pytest

from hangsafe.data import ImageRecords, RecordIO
from tests.data.mxnet.write import COLOURS, LABELS, MAGIC, PAYLOADS

FOLDER = Path(__file__).parent / "mxnet"
RECORDS, INDEX = (FOLDER / "payloads.rec").read_bytes(), (FOLDER / "payloads.idx").read_text()
OFFSETS = [int(line.split()[1]) for line in INDEX.splitlines()]


def opened(folder, records, index, kind=RecordIO):
    (folder / "été 1.rec").write_bytes(records)
    if index is not None:
        (folder / "été 1.idx").write_bytes(index)
    return kind(folder / "été 1.rec")


@pytest.mark.parametrize(
    "index",
    [
        INDEX.encode(),
        None,
        INDEX.replace("\n", "\r\n").encode("utf-8-sig"),
        INDEX.rstrip().encode(),
        INDEX.replace("\t", "  ").replace("\n", " \n\n").encode("utf-16"),
    ],
    ids=["as written", "none", "CRLF", "no last line end", "retyped"],
)
def test_payloads_read_back(tmp_path, index):
    assert list(opened(tmp_path, RECORDS, index)) == PAYLOADS


@pytest.mark.parametrize("decoder", ["pillow", "opencv"])
def test_images_and_labels_read_back(decoder):
    images, labels = zip(*ImageRecords(FOLDER / "images.rec", decoder=decoder), strict=True)
    assert [image.getpixel((4, 3)) for image in images] == COLOURS
    assert [np.asarray(label).tolist() for label in labels] == LABELS
    assert type(labels[0]) is int


@pytest.mark.parametrize("index", [None, INDEX.encode()])
def test_every_truncation_is_found_on_opening(tmp_path, index):
    # Without an index, a cut between records or in their padding leaves a valid file.
    harmless = {end - back for end in OFFSETS[1:] for back in range(4)} if index is None else set()
    for size in set(range(1, len(RECORDS) - 1)) - harmless:
        with pytest.raises(ValueError, match=rf"été 1.rec, record \d at byte \d+: .*truncated at byte {size}"):
            opened(tmp_path, RECORDS[:size], index)


def test_absurd_headers_and_wrong_indexes_are_named(tmp_path):
    with pytest.raises(ValueError, match="record 0 at byte 0: it claims 536870911 bytes"):
        opened(tmp_path, MAGIC + struct.pack("<I", 2**29 - 1), None)
    with pytest.raises(ValueError, match="claims 4294967295 labels"):
        opened(tmp_path, MAGIC + struct.pack("<I", 24) + b"\xff" * 24, None, ImageRecords)[0]
    with pytest.raises(ValueError, match="no record header at byte 4"):
        opened(tmp_path, RECORDS, b"0\t4\n")
    with pytest.raises(ValueError, match="été 1.idx, line 2: got '1'"):
        opened(tmp_path, RECORDS, b"0\t0\n1")
