# From the repository's root: docker build -f cluster/Dockerfile -t pcs-dask .
FROM python:3.14-slim
WORKDIR /opt/pcs-dask
COPY pyproject.toml requirements.lock README.md ./
COPY pcs_dask pcs_dask
RUN pip install --no-cache-dir --constraint requirements.lock ".[s3]" && useradd --create-home --uid 1000 pcs
# dask-kubernetes starts its scheduler as `dask-scheduler`, which distributed does not install.
COPY --chmod=755 cluster/dask-scheduler /usr/local/bin/
USER 1000
WORKDIR /home/pcs
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    MALLOC_TRIM_THRESHOLD_=134217728 \
    MALLOC_MMAP_THRESHOLD_=33554432
CMD ["pcs-dask", "--help"]
