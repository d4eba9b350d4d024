# The images of docker-compose.yml.

FROM milvusdb/milvus:v3.0.5 AS milvus
# A new volume takes its owner from the folder that it covers, and the stock image has none.
USER root
RUN install -d -o milvus -g milvus /var/lib/milvus
USER milvus

FROM rclone/rclone:1.73.3 AS rclone

FROM python:3.14-slim-bookworm AS twotower
COPY --from=rclone /usr/local/bin/rclone /usr/local/bin/rclone
RUN apt-get update \
    && apt-get install --yes --no-install-recommends haproxy \
    && rm -r /var/lib/apt/lists
# PyTorch's name for a build: `cpu`, or one such as `cu130`, which adds several GB of CUDA libraries.
ARG TORCH_BUILD=cpu
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt --no-deps \
    --index-url "https://download.pytorch.org/whl/$TORCH_BUILD" torch
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[delta,postgres,s3]" \
    && useradd --create-home --uid 1000 twotower \
    && install -d -o twotower -g twotower -m 700 /buckets /sockets /state \
    && install -d /dags \
    && cp /source/dags/twotower_dags/twotower_specs.py /dags
USER 1000
WORKDIR /home/twotower
# Without this file, Ray's head asks the clouds' metadata addresses where it is running.
RUN echo "provider: {type: local}" > ray_bootstrap_config.yaml
