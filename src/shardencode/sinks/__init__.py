"""Sinks write a shard's rows to files that storage commits, and read them back."""

TYPES = {
    "webdataset": "tars:TarSink",
    "parquet": "parquet:ParquetSink",
    "npy": "npy:NpySink",
    "files": "files:FilesSink",
    "csv": "csv:CsvSink",
}
