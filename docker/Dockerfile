# Build from the repository's root: docker build -f docker/Dockerfile .
FROM python:3.12-slim

RUN useradd --uid 10001 --create-home einquery && install -d -o einquery -g einquery /data

COPY pyproject.toml README.md /src/
COPY client /src/client
COPY kernels /src/kernels
COPY server /src/server
RUN pip install --no-cache-dir "/src[gpu,files,cluster]" && rm -r /src

# Compiling needs no GPU. At run time the NVIDIA Container Toolkit supplies the driver.
ARG CUDA_ARCH=sm_90a
RUN einquery kernels build --arch "$CUDA_ARCH" --out /opt/einquery/kernels && rm -r ~/.cache/einquery

# A copied file keeps its mode, which may let no one but its owner read it.
COPY --chown=einquery docker/healthcheck.py /opt/einquery/healthcheck.py

ENV EINQUERY_HOST=0.0.0.0 \
    EINQUERY_DATABASE=/data/einquery.duckdb \
    EINQUERY_KERNEL_DIR=/opt/einquery/kernels \
    XDG_CACHE_HOME=/data/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000 8815
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "/opt/einquery/healthcheck.py"]
ENTRYPOINT ["einquery"]
CMD ["serve"]
