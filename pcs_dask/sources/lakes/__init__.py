"""Collections of images in tar shards, in Parquet parts, or named by a manifest table."""
