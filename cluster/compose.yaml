# A whole cluster on one machine, published on loopback only. See docs/clusters.md.
name: pcs-dask

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the S3 store}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the S3 store}

x-node: &node
  image: pcs-dask:local
  build: { context: .., dockerfile: cluster/Dockerfile }
  environment:
    <<: *credentials
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_EC2_METADATA_DISABLED: "true"
    PREFECT_API_URL: http://prefect:4200/api

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -s3 -master.telemetry=false
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  scheduler:
    <<: *node
    command: dask scheduler
    ports: ["127.0.0.1:8786:8786", "127.0.0.1:8787:8787"]

  worker:
    <<: *node
    command: dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit 2GB
    depends_on: [scheduler, s3]
    deploy: { replicas: 2 }

  prefect:
    <<: *node
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/pcs/ui
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/home/pcs"]

volumes:
  s3:
  prefect:
