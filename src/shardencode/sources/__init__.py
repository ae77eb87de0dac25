"""Sources plan an input as shards and read each shard as records."""

TYPES = {
    "webdataset": "tars:TarSource",
    "parquet": "parquet:ParquetSource",
    "folder": "folder:FolderSource",
    "manifest": "json_list:JsonListSource",
    "csv": "csv:CsvSource",
    "numeric_csv": "numeric_csv:NumericCsvSource",
    "random": "random:RandomSource",
}
