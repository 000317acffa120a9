# From the repository's root: docker build --file deploy/Dockerfile --target cpu|cuda --tag NAME .
FROM python:3.14-slim-trixie AS base
# Debian drops a version when it publishes the next, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /cache splitserve \
    && install --directory --owner splitserve --group splitserve /cache
# With these, only /cache and /tmp are written to.
ENV HOME=/cache XDG_CACHE_HOME=/cache
ENV PATH=/opt/splitserve/bin:$PATH SPLITSERVE_HOST=0.0.0.0
# As process 1, a server would ignore any signal that comes before its handlers are set.
ENTRYPOINT ["tini", "--", "splitserve"]
CMD ["serve"]

FROM base AS build
RUN python3 -m venv /opt/splitserve
WORKDIR /source
COPY constraints.txt .
# Where torch comes from. Without it, pip takes the CUDA build, which also runs on a CPU but is gigabytes larger.
ARG TORCH_INDEX=""
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
# For example [nixl].
ARG EXTRAS=""
RUN pip install --no-cache-dir --constraint constraints.txt ".$EXTRAS"

# torch brings the CUDA libraries, and the container runtime the driver.
FROM base AS cuda
# Triton compiles its launchers when a server starts.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver there without telling the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build /opt/splitserve /opt/splitserve
USER 10001:10001

FROM base AS cpu
COPY --from=build /opt/splitserve /opt/splitserve
USER 10001:10001
