# Both images, built from the repository's root:
#
#   docker build -f deploy/Dockerfile --target cpu  -t flotilla:0.1.0      .
#   docker build -f deploy/Dockerfile --target cuda -t flotilla:0.1.0-cuda .

ARG RUST_IMAGE=rust:1.95-trixie
ARG PYTHON_IMAGE=python:3.12-slim-trixie
ARG BASE_IMAGE=debian:trixie-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package flotilla && cp target/release/flotilla /flotilla

# NVIDIA's wheels are the smallest way to the three libraries that Flotilla loads. They need a driver of 580 or later.
FROM ${PYTHON_IMAGE} AS nvidia
ARG NVIDIA_WHEELS="nvidia-cuda-nvrtc==13.0.88 nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9"
RUN pip install --no-cache-dir --no-deps --target /wheels ${NVIDIA_WHEELS} \
    && mkdir -p /nvidia/lib /nvidia/licenses \
    && for library in libnvrtc libnvrtc-builtins libcublasLt libnccl; do \
        cp $(find /wheels -name "$library.so.*") /nvidia/lib || exit 1; \
    done \
    && cp -R /wheels/*.dist-info /nvidia/licenses

FROM ${BASE_IMAGE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 flotilla \
    && useradd --uid 65532 --gid 65532 --no-log-init --home-dir /cache --shell /usr/sbin/nologin flotilla \
    && install --directory --owner 65532 --group 65532 /cache
COPY LICENSE /usr/share/doc/flotilla/
# The only folder that Flotilla writes to. Mount a volume on it to keep downloads and compiled kernels.
ENV HOME=/cache HF_HOME=/cache/huggingface FLOTILLA_KERNEL_CACHE=/cache/kernels
# Loopback cannot be reached from outside a container.
ENV FLOTILLA_HOST=0.0.0.0
EXPOSE 8000 8001
ENTRYPOINT ["flotilla"]
CMD ["--help"]

FROM base AS cuda
# The chart starts a worker that needs IPC_LOCK through this copy of setpriv, so that it need not run as root.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 libcap2-bin \
    && rm -rf /var/lib/apt/lists/* \
    && install -D /usr/bin/setpriv /usr/local/libexec/setpriv-ipc-lock \
    && setcap cap_ipc_lock+ep /usr/local/libexec/setpriv-ipc-lock
COPY --from=nvidia /nvidia/lib /usr/local/lib/
COPY --from=nvidia /nvidia/licenses /usr/share/doc/nvidia/
RUN ldconfig
# The container runtime mounts the driver, on some clusters in this folder. NVIDIA_VISIBLE_DEVICES is left to it too,
# so that a pod sees only the GPUs that it was given.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build /flotilla /usr/local/bin/flotilla
USER 65532:65532

# Last, so that it is the default target.
FROM base AS cpu
COPY --from=build /flotilla /usr/local/bin/flotilla
USER 65532:65532
