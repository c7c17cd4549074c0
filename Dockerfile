# The server, for NVIDIA GPUs or the CPU. See docs/serving.md.
#
#   docker build -t vdcores .
#   docker run --gpus all -p 8000:8000 -e VDCORES_API_KEY -v vdcores:/home/vdcores/.cache vdcores MODEL

FROM ubuntu:24.04 AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ git make python3-dev python3-venv
RUN python3 -m venv /opt/vdcores
COPY . /source
RUN /opt/vdcores/bin/pip install --no-cache-dir /source

# The package brings the kernels' compiler, and `--gpus` brings the driver.
FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home vdcores
COPY --from=build /opt/vdcores /opt/vdcores
USER vdcores
RUN mkdir /home/vdcores/.cache
ENV PATH=/opt/vdcores/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
# An empty key is refused, so the server starts only with a real one or with --no-api-key.
ENV VDCORES_API_KEY=""
EXPOSE 8000
ENTRYPOINT ["vdcores", "serve", "--host", "0.0.0.0"]
