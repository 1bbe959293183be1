"""Data as its formats' own tools write it, and loaders that know nothing of the plugin."""

import io
import struct

import boto3
import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import IterableDataset, get_worker_info


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=4)
    return buffer.getvalue()


def arrow(new=pa.ipc.new_stream, **columns):
    table = pa.table(columns)
    buffer = io.BytesIO()
    with new(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=4)
    return buffer.getvalue()


def hdf5(**tables):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.update(tables)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def records(*messages):
    def masked(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    sizes = [struct.pack("<Q", len(message)) for message in messages]
    return b"".join(n + masked(n) + m + masked(m) for n, m in zip(sizes, messages, strict=True))


def example(sequences=None, **features):
    from tfrecord import TFRecordWriter

    if sequences:
        return TFRecordWriter.serialize_tf_sequence_example(features, sequences)
    return TFRecordWriter.serialize_tf_example(features)


def chunk(*items):
    """The layout that MDS and LitData share."""
    ends = [4 * len(items) + 8]
    for item in items:
        ends.append(ends[-1] + len(item))
    return struct.pack(f"<{len(ends) + 1}I", len(items), *ends) + b"".join(items)


class Files(IterableDataset):
    """`cut` turns an object's bytes into samples."""

    def __init__(self, dataset, cut, keys=None, is_split=True):
        self.bucket = dataset.bucket
        self.keys = keys or dataset.keys
        self.cut = cut
        self.is_split = is_split

    def __iter__(self):
        s3 = boto3.client("s3")
        info = get_worker_info()
        for key in self.keys[info.id :: info.num_workers] if info and self.is_split else self.keys:
            yield from self.cut(s3.get_object(Bucket=self.bucket, Key=key)["Body"].read())
