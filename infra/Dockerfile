# From the repository's root:
#   docker build -f infra/Dockerfile --target cuda -t sagepipe:cuda .
#   docker build -f infra/Dockerfile --target cpu -t sagepipe:cpu .
# boto3 is for Ray's autoscaler on AWS. It is resolved together with s3fs, which allows only a few botocores.
# Each image names its HOME: `ray up` reads that variable to place the token where the head will look for it.
FROM python:3.11-slim-bookworm AS base
# Triton builds its launcher with gcc. KubeRay's probes use wget, and Ray's cluster launcher uses rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray
ENV PIP_NO_CACHE_DIR=1 RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
WORKDIR /opt/sagepipe
COPY pyproject.toml constraints.txt README.md sagepipe.py ./
COPY benchmarks benchmarks
COPY jobs jobs
COPY partitioning partitioning
COPY pipeline pipeline
COPY recipes recipes

FROM base AS cpu
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu \
    && pip install -c constraints.txt '.[s3,metis,ray-serve]' boto3
USER 1000
ENV HOME=/home/ray
WORKDIR /home/ray

FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=/usr/local/nvidia/bin:$PATH
# DGL's CUDA builds end at torch 2.4.0.
RUN sed -i -E '/^(torch|dgl|triton)==/d' constraints.txt \
    && pip install -c constraints.txt torch==2.4.0 dgl==2.4.0+cu121 '.[s3,metis,ray-serve]' boto3 \
       -f https://data.dgl.ai/wheels/torch-2.4/cu121/repo.html
USER 1000
ENV HOME=/home/ray
WORKDIR /home/ray
