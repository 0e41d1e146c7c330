# EINQUERY_TOKEN=... docker compose -f docker/compose.yaml up
# With workers: also set EINQUERY_CLUSTER=tcp://scheduler:8786, and pass --profile cluster
name: einquery

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      CUDA_ARCH: ${CUDA_ARCH:-sm_90a}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-dask: &dask
  <<: *image
  profiles: [cluster]
  entrypoint: [dask]
  networks: [cluster]
  init: true
  healthcheck:
    disable: true

services:
  einquery:
    <<: *image
    environment:
      EINQUERY_TOKEN: ${EINQUERY_TOKEN:?set EINQUERY_TOKEN to the token that clients must send}
      EINQUERY_DEVICE: cpu
      EINQUERY_CLUSTER: ${EINQUERY_CLUSTER:-}
    networks: [default, cluster]
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8815:8815
    volumes:
      - data:/data
    stop_grace_period: 30s # longer than the server's drain

  scheduler:
    <<: *dask
    command: [scheduler, --port, "8786", --no-dashboard]
    environment: # so that blocks stay on the workers that they were dealt to
      DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__START: "False"
      DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING: "False"

  worker:
    <<: *dask
    command: [worker, "tcp://scheduler:8786", --nthreads, "2", --no-nanny, --no-dashboard]
    environment:
      EINQUERY_DEVICE: cpu
    depends_on: [scheduler]
    deploy:
      replicas: 2

networks:
  cluster:
    internal: true # whoever can reach Dask can run code in it

volumes:
  data:
