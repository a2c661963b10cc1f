"""Has MXNet write this folder's files. Run it in an environment with mxnet==1.9.1, numpy<1.24 and OpenCV."""

import struct
from pathlib import Path

MAGIC = struct.pack("<I", 0xCED7230A)
PAYLOADS = [b"plain", b"", MAGIC, MAGIC * 3, b"four" + MAGIC + b"x", b"x" + MAGIC, MAGIC + b"abcd" + MAGIC, b"end"]
LABELS = [3, 0.5, [1, 2, 4]]
COLOURS = [(200, 100, 50), (0, 255, 0), (1, 2, 3)]

if __name__ == "__main__":
    import numpy as np
    from mxnet import recordio

    def write(name, records):
        stem = Path(__file__).parent / name
        file = recordio.MXIndexedRecordIO(f"{stem}.idx", f"{stem}.rec", "w")
        for key, record in enumerate(records):
            file.write_idx(key, record)
        file.close()

    def image_record(label, colour):
        header = recordio.IRHeader(0, label, 0xCED7230A, 0)  # an id that splits the record
        return recordio.pack_img(header, np.full((4, 5, 3), colour[::-1], np.uint8), quality=3, img_fmt=".png")

    write("payloads", PAYLOADS)
    write("images", map(image_record, LABELS, COLOURS))
