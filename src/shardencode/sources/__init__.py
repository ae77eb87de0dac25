"""Sources plan an input as shards and read each shard as records."""

TYPES = {
    "webdataset": "tars:TarSource",
    "parquet": "parquet:ParquetSource",
    "folder": "folder:FolderSource",
    "manifest": "manifest:ManifestSource",
    "csv": "csv:CsvSource",
    "numeric_csv": "numeric_csv:NumericCsvSource",
    "random": "random:RandomSource",
}
