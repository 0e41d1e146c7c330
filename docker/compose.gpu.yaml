# EINQUERY_TOKEN=... docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up
services:
  einquery: &gpu
    environment:
      EINQUERY_DEVICE: cuda:0 # named, so that a card that cannot be used is an error at start
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
  worker: *gpu
