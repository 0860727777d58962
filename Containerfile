# UNTESTED: no container runtime has built or run this.
#   podman build -t anyrdma .
#   podman run --rm anyrdma demo

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN make build && make install PREFIX=/stage

FROM debian:bookworm-slim
RUN apt-get -qq update \
    && apt-get -qq install --no-install-recommends ethtool ibverbs-utils iproute2 libelf1 perftest \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /stage /usr/local
COPY configs /usr/local/share/anyrdma
ENTRYPOINT ["anyrdma"]
