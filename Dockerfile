# torchtitan for NVIDIA GPUs: docker build -t torchtitan .
# PyTorch's wheels bring CUDA and NCCL with them, and the NVIDIA Container Toolkit mounts the host's driver.
FROM python:3.11-slim-bookworm

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1

# torch.compile needs a compiler, and NCCL the verbs libraries for InfiniBand. Debian keeps only the newest of each.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/torchtitan

# torch is gigabytes, so it has a layer that a change to the source leaves alone.
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt torch

# `dev` has what scripts/gpu_check.sh needs.
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt --editable ".[dev,eval,fla,float8,report,s3,wandb]" \
    && useradd --create-home --uid 1000 trainer \
    && install --directory --owner trainer assets outputs

USER 1000
CMD ["./run_llama_train.sh"]
