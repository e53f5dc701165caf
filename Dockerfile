# torch's wheels bring their CUDA libraries, so a node needs only the NVIDIA driver (580 or newer) and container toolkit.
FROM python:3.14-slim-trixie

# KubeRay's health checks use wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /opt/raypipe
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY raypipe raypipe
COPY jobs jobs
RUN pip install --no-cache-dir --constraint requirements.lock .

ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver at /usr/local/nvidia and does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000
WORKDIR /home/ray
CMD ["raypipe", "--help"]
