# An image for the nodes of a Kubernetes cluster, from `shoal up` or from KubeRay.
# Build yours on it, with your packages:
#   docker build -t REGISTRY/shoal:TAG .
# Drivers need the same minor version of Python as the nodes.
ARG PYTHON_VERSION=3.11
FROM python:${PYTHON_VERSION}-slim

# KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /opt/shoal/
COPY src /opt/shoal/src
COPY docker /opt/shoal/docker
# A login shell resets the PATH, and keeps /usr/local/bin, where `python` is too.
RUN pip install --no-cache-dir '/opt/shoal[dashboard,envs,kubernetes,metrics]' \
    && install /opt/shoal/docker/ray /usr/local/bin/ray \
    && cp /opt/shoal/docker/shoal-as-ray.pth \
        "$(python -c 'import site; print(site.getsitepackages()[0])')" \
    && useradd --uid 1000 --user-group --create-home shoal

USER 1000:1000
WORKDIR /home/shoal
ENV PYTHONUNBUFFERED=1
CMD ["shoal", "--help"]
