# Two images, both from uv.lock. Build from the repository's root:
#
#   docker build -f docker/Dockerfile --target component -t clipsieve:0.1.0 .
#   docker build -f docker/Dockerfile --target component --build-arg TORCH=cpu -t clipsieve:0.1.0-cpu .
#   docker build -f docker/Dockerfile --target airflow -t clipsieve-airflow:0.1.0 .

# Any Debian or Ubuntu image with Python 3.11 or later. PyTorch's wheels bring CUDA's libraries with them.
ARG BASE_IMAGE=python:3.11-slim-bookworm
# Behind a proxy with its own certificates, mount them into the build and name the file here.
ARG SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt

FROM ${BASE_IMAGE} AS uv
ARG SSL_CERT_FILE
RUN python3 -m venv /opt/uv && PIP_CERT=$SSL_CERT_FILE /opt/uv/bin/pip install --no-cache-dir uv==0.14.0

FROM uv AS build
ENV PATH=/opt/uv/bin:$PATH UV_PYTHON_DOWNLOADS=never UV_FROZEN=1
WORKDIR /src
COPY pyproject.toml uv.lock ./

FROM build AS requirements
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# The lock has the hashes of PyTorch's CUDA wheels only, so the CPU variant takes its versions without hashes.
RUN locked() { uv export --no-dev --no-emit-project --no-header --no-annotate "$@"; } \
    && locked --extra dvc --extra onnx --extra s3 --extra synth > cuda.txt \
    && locked --extra dvc --extra onnx --extra s3 --extra synth --no-hashes \
        | grep -Ev '^(cuda-|nvidia-|triton=)' > cpu.txt \
    && locked --extra airflow --extra server --prune faiss-cpu --prune open-clip-torch --prune timm \
        --prune torch --prune torchvision --prune transformers > airflow.txt

FROM build AS wheel
ARG SSL_CERT_FILE
COPY README.md LICENSE* ./
COPY components components
RUN uv build --wheel --no-cache --out-dir /dist

FROM ${BASE_IMAGE} AS runtime
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends catatonit git openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 clipsieve \
    && python3 -m venv --without-pip /opt/venv
ENV PATH=/opt/venv/bin:$PATH VIRTUAL_ENV=/opt/venv PYTHONUNBUFFERED=1 LANG=C.UTF-8 \
    DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true SCARF_ANALYTICS=false
WORKDIR /home/clipsieve
COPY --from=uv /opt/uv/bin/uv /usr/local/bin/

# Airflow with the DAGs, and MLflow's server. It has no PyTorch.
FROM runtime AS airflow
ARG SSL_CERT_FILE
ARG UV_CACHE_DIR=/var/cache/uv
COPY --from=requirements /src/airflow.txt /opt/requirements.txt
RUN --mount=type=cache,target=/var/cache/uv \
    uv pip install --no-deps --compile-bytecode --link-mode copy -r /opt/requirements.txt
COPY --from=wheel /dist /opt/dist
RUN uv pip install --no-deps --no-cache /opt/dist/*.whl \
    && python -m compileall -q /opt/venv/lib/python3*/site-packages/clipsieve
COPY dags /opt/dags
ENV AIRFLOW__CORE__DAGS_FOLDER=/opt/dags AIRFLOW__CORE__LOAD_EXAMPLES=False
USER 1000
ENTRYPOINT ["catatonit", "--", "airflow"]

# Every stage. The source is the last layer, so a change to it leaves the 6 GB below alone.
FROM runtime AS component
ARG SSL_CERT_FILE
ARG UV_CACHE_DIR=/var/cache/uv
# cuda or cpu
ARG TORCH=cuda
# torch.compile builds its kernels as it runs, with a compiler and Python's headers, which Debian's own Python lacks.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ gcc libc6-dev \
    && include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
    && if [ ! -f "$include/Python.h" ]; then apt-get install -y --no-install-recommends python3-dev; fi \
    && rm -rf /var/lib/apt/lists/*
COPY --from=requirements /src/${TORCH}.txt /opt/requirements.txt
RUN --mount=type=cache,target=/var/cache/uv \
    if [ "$TORCH" = cpu ]; then export UV_TORCH_BACKEND=cpu; fi \
    && uv pip install --no-deps --compile-bytecode --link-mode copy -r /opt/requirements.txt
COPY --from=wheel /dist /opt/dist
RUN uv pip install --no-deps --no-cache /opt/dist/*.whl \
    && python -m compileall -q /opt/venv/lib/python3*/site-packages/clipsieve
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
USER 1000
ENTRYPOINT ["clipsieve"]
