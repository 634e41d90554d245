# Images for jobs on Kubernetes. docs/kubernetes.md says how to use them.
#
#   docker build --tag sateen .                          the command alone
#   docker build --tag sateen-torch --target torch .     with Python, the package and PyTorch
FROM rust:1.95-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels host/python

FROM python:3.12-slim-bookworm AS torch
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[torch]"
CMD ["sateen", "--help"]

FROM debian:bookworm-slim
COPY --from=build /source/target/release/sateen /usr/local/bin/sateen
CMD ["sateen", "--help"]
