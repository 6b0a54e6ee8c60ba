# vllm-kvpool on the official vllm-ascend image. The build needs no network, only the wheels that
# docs/ascend.md puts in dist/. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile --build-arg BASE_IMAGE=IMAGE -t vllm-kvpool:1 .
ARG BASE_IMAGE

FROM ${BASE_IMAGE} AS build
COPY . /src
WORKDIR /src
# The image has the compiler, and every build tool but this one.
RUN python3 -m pip install --no-index --find-links dist nanobind
RUN python3 -m pip wheel --no-index --no-deps --no-build-isolation --wheel-dir dist .

FROM ${BASE_IMAGE}
# The project's extras, with commas between them. Empty for none.
ARG EXTRAS=s3
COPY --from=build /src/dist /opt/vllm-kvpool
RUN python3 -m pip install --no-index --find-links /opt/vllm-kvpool "vllm-kvpool[${EXTRAS}]"
