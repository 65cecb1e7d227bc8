# Build with a checkout of cubit-jax as the context. CUDA comes with JAX's wheels; a node needs only the driver.
FROM python:3.12-slim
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
