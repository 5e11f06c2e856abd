# From the repository's root: docker build -f docker/Dockerfile -t mstar .
# docker/README.md explains the arguments.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# cosmos_guardrail, for checkpoints that ask for it. It needs OpenCV's libraries and torch's own torchvision.
ARG GUARDRAIL=

# tini reaps the processes that a killed worker leaves behind, and model_kwargs.compile needs g++.
# Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini g++ ${GUARDRAIL:+libgl1 libglib2.0-0} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home mstar \
    && install --directory --owner mstar --group mstar /cache /results

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /src

# cpu, cuda, rocm or xpu. The build stops if the torch that it gets cannot drive that device.
ARG TORCH_VARIANT=cpu
# PyTorch's index for that variant. Without it pip's own is used, whose Linux torch is the CUDA build.
ARG TORCH_INDEX_URL=
COPY constraints.txt ./
COPY docker/check_torch.py docker/
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX_URL:+"--index-url=$TORCH_INDEX_URL"} \
        torch ${GUARDRAIL:+torchvision} \
    && python docker/check_torch.py "$TORCH_VARIANT"

COPY pyproject.toml README.md ./
COPY configs configs
COPY mstar mstar
RUN pip install --no-cache-dir --constraint constraints.txt ".[postgres,otel]" ${GUARDRAIL:+"$GUARDRAIL"}

# All that is written goes to /cache, /results, /tmp and /dev/shm, so the rest can be mounted read-only.
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    MSTAR_CACHE_DIR=/cache/mstar \
    MSTAR_RESULTS_FOLDER=/results \
    PYTHONUNBUFFERED=1
# The default store goes by the host's name, which is new in each container.
VOLUME /results
# By number, which is what Kubernetes needs to see that it is not root.
USER 10001:10001
WORKDIR /home/mstar
EXPOSE 8000

# Healthy means that every rank is warm. The start period is as long as startup_timeout_s.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m --retries=3 \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["tini", "--", "mstar"]
# It exits with 2 unless MSTAR_API_KEY is set.
CMD ["serve", "cosmos3_demo", "--host", "0.0.0.0", "--port", "8000"]
