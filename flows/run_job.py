"""Run one job file as a Prefect flow: python flows/run_job.py flows/photos.toml"""

import sys

from pcs_dask.flows.nightly import nightly

if __name__ == "__main__":
    nightly(sys.argv[1])
