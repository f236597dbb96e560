FROM rust:1.95-bookworm AS build
# `dev` builds faster, and runs slower.
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN cargo build --locked --profile "$PROFILE" --bins \
    && mkdir /out \
    && cd "target/$(echo "$PROFILE" | sed 's/^dev$/debug/')" \
    && cp caseledger case-manager case-replica /out \
    && rm -rf /src/target

FROM debian:bookworm-slim
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid 10001 --no-create-home caseledger \
    && install -d -o caseledger -g caseledger -m 700 \
        /data /replicas /identity /manifests /keys/master /keys/manager /keys/vendor
# The slim image has no certificate authorities.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/ /usr/local/bin/
COPY docker/make-keys /usr/local/bin/
USER 10001
CMD ["caseledger", "--help"]
