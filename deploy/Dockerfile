# One image for the head and the workers. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvmesh:0.1.0 .
# PyPI's torch brings CUDA, NCCL and Triton with it, so a node needs only NVIDIA's driver.
# For --kv-transport nixl, add: --build-arg 'EXTRAS=[nixl]'

FROM python:3.11-slim-bookworm

# The compiler stays: Triton builds its launchers at run time. KubeRay's probes call wget, and the
# cluster launcher's head sets up workers with ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# The launcher's head adds nodes with boto3.
ARG EXTRAS=""
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt \
        --config-settings build-dir=/tmp/build "/source${EXTRAS}" "boto3==1.*" \
    && rm -rf /tmp/build

# Ray's tools expect this user, and the launcher reads HOME from the image.
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray

ENV HOME=/home/ray \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1

EXPOSE 8000
CMD ["kvmesh", "serve", "--host", "0.0.0.0"]
