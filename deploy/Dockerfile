# Built from the repository's root. The targets are `front` (tokenizer and scheduler, without torch),
# `worker` and `gpu-worker`. Libraries are installed before Shoal, so that a change of source rebuilds little.

FROM python:3.11-slim AS base
ENV PIP_CONSTRAINT=/opt/shoal/constraints.txt \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    XDG_CACHE_HOME=/cache
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --create-home shoal && install -d -o shoal -g shoal /cache /state
COPY constraints.txt /opt/shoal/
ENTRYPOINT ["shoal"]

FROM base AS wheel
COPY pyproject.toml README.md /src/
COPY client /src/client
COPY services /src/services
RUN pip wheel --no-deps --wheel-dir /dist /src

# The project without its source installs just the libraries.
FROM base AS front-libraries
COPY pyproject.toml /opt/shoal/
RUN touch /opt/shoal/README.md && pip install '/opt/shoal[front]'

FROM front-libraries AS front
COPY --from=wheel /dist /opt/shoal/dist
RUN pip install --no-deps --force-reinstall /opt/shoal/dist/*.whl
USER 10001
CMD ["tokenizer"]

FROM front-libraries AS worker
# For libraries that thread with OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch && pip install '/opt/shoal[server]'
COPY --from=wheel /dist /opt/shoal/dist
RUN pip install --no-deps --force-reinstall /opt/shoal/dist/*.whl
USER 10001
CMD ["worker"]

# Last, because Docker's older builder makes every stage before its target.
# PyPI's torch brings Triton and CUDA's libraries. The driver comes from the host.
FROM front-libraries AS gpu-worker
# Triton compiles a little C when it starts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*
RUN pip install '/opt/shoal[server]'
COPY --from=wheel /dist /opt/shoal/dist
RUN pip install --no-deps --force-reinstall /opt/shoal/dist/*.whl
COPY deploy/claim-gpus /usr/local/bin/
# GKE mounts the driver in /usr/local/nvidia, and tells neither the loader nor Triton, which both read this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 10001
CMD ["worker"]
