# For `prefect deploy --prefect-file flows/prefect.yaml --all`. The pool's workers need pcs-dask and the job file.
name: pcs-dask
pull: []
deployments:
  - name: photos
    entrypoint: pcs_dask.flows.nightly.nightly
    parameters:
      job_file: /data/photos.toml
      timeout: 23h
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    work_pool:
      name: pcs-dask
      job_variables:
        env:
          DO_NOT_TRACK: "1"
