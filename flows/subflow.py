"""The pipeline as a subflow of your own: python flows/subflow.py PHOTOS OUT"""

import sys

from pcs_dask.flows.pipeline import pipeline  # isort: skip  (first, so that it turns Prefect's telemetry off)

import pandas as pd
from prefect import flow

from pcs_dask import Job


@flow(log_prints=True)
def count_tags(photos: str, out: str) -> None:
    summary = pipeline(photos, out, Job(bytes="10KiB"))
    print(f"{summary['new_rows']} new images")
    print(pd.read_parquet(f"{out}/tags").tags.explode().value_counts())


if __name__ == "__main__":
    count_tags(*sys.argv[1:])
