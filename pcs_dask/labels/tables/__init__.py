"""Label tables: delimited text, workbooks, JSON records and Parquet."""
