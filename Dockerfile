# docker build --target cpu -t narrowcast:0.1.0 .
# docker build --target cuda -t narrowcast:0.1.0-cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS source
WORKDIR /src
RUN python -m venv /opt/narrowcast
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY server server

FROM source AS install-cpu
RUN /opt/narrowcast/bin/pip install --no-cache-dir --constraint constraints.txt .

# CUDA, cuDNN and TensorRT come as wheels, and the host's container toolkit supplies the driver.
FROM source AS install-cuda
RUN /opt/narrowcast/bin/pip install --no-cache-dir --constraint constraints.txt ".[cuda,tensorrt]"

FROM ${BASE} AS runtime
RUN install -d -o 10001 -g 10001 /var/lib/narrowcast
# HOME holds downloads' and drivers' caches. With it in /tmp, the root file system can be read-only.
ENV PATH=/opt/narrowcast/bin:$PATH \
    HOME=/tmp \
    NARROWCAST_HOST=0.0.0.0 \
    NARROWCAST_STORE=/var/lib/narrowcast
USER 10001:10001
VOLUME /var/lib/narrowcast
EXPOSE 8000 8001 8002
ENTRYPOINT ["narrowcast"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=install-cuda /opt/narrowcast /opt/narrowcast
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=install-cpu /opt/narrowcast /opt/narrowcast
