# EINQUERY_TOKEN=... docker compose -f docker/compose.yaml up
name: einquery

services:
  einquery:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        CUDA_ARCH: ${CUDA_ARCH:-sm_90a}
    environment:
      EINQUERY_TOKEN: ${EINQUERY_TOKEN:?set EINQUERY_TOKEN to the token that clients must send}
      EINQUERY_DEVICE: cpu
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8815:8815
    volumes:
      - data:/data
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s # longer than the server's drain
    restart: unless-stopped

volumes:
  data:
