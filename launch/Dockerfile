# Build with a checkout of cubit-jax as the context. CUDA comes with JAX's wheels; a node needs only the driver.
FROM python:3.14-slim
# Without InfiniBand's user libraries, NCCL falls back to TCP in silence.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# For a driver older than 580: --build-arg EXTRAS=cuda12,cloud
ARG EXTRAS=cuda,cloud
WORKDIR /opt/cubit-jax
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY cubit_jax cubit_jax
COPY configs configs
COPY launch launch
RUN pip install --no-cache-dir ".[$EXTRAS]"
WORKDIR /tmp
ENV PYTHONUNBUFFERED=1
CMD ["cubit", "--help"]
