# The image of cluster/rayjob.yaml. docs/kubernetes.md explains it. It has not been built or run on Kubernetes.
# torch's wheels include CUDA's libraries, so the base image needs none.
FROM python:3.14-slim-bookworm

WORKDIR /opt/texbias
COPY . .
# KubeRay's probes use wget. The compiler that FFCV needs stays, because Triton uses it at run time.
RUN bash cluster/install_apt_packages.sh make wget \
    && UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=cluster/constraints.txt make cloud \
    && rm -rf /var/lib/apt/lists/*

# KubeRay may start Ray in a login shell, which resets PATH.
# Unless ~/ray_bootstrap_config.yaml exists, Ray's head queries the cloud metadata address.
RUN echo 'export PATH="/opt/texbias/.venv/bin:$PATH"' > /etc/profile.d/texbias.sh \
    && useradd --create-home --uid 1000 texbias \
    && echo '{}' > /home/texbias/ray_bootstrap_config.yaml
ENV PATH=/opt/texbias/.venv/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true

USER 1000
WORKDIR /home/texbias
CMD ["texbias", "--help"]
