# The PyTorch and DALI wheels bring their own CUDA libraries; the node provides the driver.
FROM python:3.11-slim-bookworm

# torch.compile builds its kernels with the system's compiler. NCCL reaches RDMA devices through libibverbs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home winnow

ARG EXTRAS=cloud,dali-cuda13
WORKDIR /opt/winnow
COPY pyproject.toml README.md image-constraints.txt ./
COPY data_pipelines data_pipelines
COPY trainer trainer
COPY winnow winnow
COPY launch launch
RUN pip install --no-cache-dir --constraint image-constraints.txt ".[${EXTRAS}]"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
USER 10001:10001
WORKDIR /home/winnow
CMD ["winnow", "--help"]
