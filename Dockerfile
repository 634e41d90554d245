# An image for jobs on Kubernetes. docs/kubernetes.md says how to add Sateen to one of your own.
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM debian:bookworm-slim
COPY --from=build /built/bin/sateen /usr/local/bin/sateen
CMD ["sateen", "--help"]
