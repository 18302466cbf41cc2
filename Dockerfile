# docker build -t tokenloom:cpu .
# docker build -t tokenloom:cuda --target cuda .

FROM python:3.11.14-slim-bookworm AS base
ENV PATH=/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1


FROM base AS compiler
# Debian withdraws a package's old versions, so a pin here would break the build at the next security update.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*


FROM compiler AS wheel
COPY pyproject.toml setup.py MANIFEST.in README.md /source/
COPY tokenloom /source/tokenloom
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM base AS cpu-packages
# Where torch's CPU build comes from. Empty means pip's own index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY requirements/serve.txt /requirements.txt
RUN python -m venv /venv \
    && /venv/bin/pip install --no-deps ${TORCH_INDEX:+--index-url="$TORCH_INDEX"} "$(grep '^torch==' /requirements.txt)" \
    && /venv/bin/pip install -r /requirements.txt


# PyPI's torch is the CUDA build. It pins Triton and the CUDA libraries, so only the driver comes from the host.
FROM base AS cuda-packages
COPY requirements/serve.txt /requirements.txt
RUN python -m venv /venv \
    && /venv/bin/pip install -r /requirements.txt


FROM base AS server
RUN install -d -o 10001 -g 10001 /cache
# torch asks for the user's name, which /etc/passwd lacks. hadolint takes any name with TOKEN in it for a secret.
# hadolint ignore=DL3064
ENV USER=tokenloom \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    TOKENLOOM_HOST=0.0.0.0 \
    TOKENLOOM_PORT=8000
VOLUME /cache
EXPOSE 8000
# http.client, unlike urllib, ignores a proxy that was set for downloads.
HEALTHCHECK --interval=10s --timeout=5s --start-period=20m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TOKENLOOM_PORT'])); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
# No shell in between: the server is process 1, and SIGTERM reaches it.
ENTRYPOINT ["tokenloom"]
CMD ["serve"]


FROM server AS cuda
# Triton compiles its launchers with a C compiler at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-packages /venv /venv
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl \
    && python -c "import torch, triton; assert torch.version.cuda, 'This is not a CUDA build of torch.'"
# Some clusters, such as GKE's, mount the driver in /usr/local/nvidia. Without a GPU, fail rather than use the CPU.
# hadolint ignore=DL3064
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TOKENLOOM_DEVICE=cuda
USER 10001:10001


FROM server AS cpu
COPY --from=cpu-packages /venv /venv
COPY --from=wheel /wheel /wheel
# The package installs even where its C kernels fail to compile, and would then be several times slower.
RUN pip install --no-deps /wheel/*.whl \
    && python -c "from tokenloom.kernels import cpu; assert cpu.instruction_sets(), 'The C kernels are missing.'"
USER 10001:10001
