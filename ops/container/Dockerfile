# From the repository's root: docker build -f ops/container/Dockerfile --target web .

# The build that Towline's tests run against.
FROM mambaorg/micromamba:2 AS minio
USER root
RUN micromamba install --yes --name base --channel conda-forge minio-server \
    && micromamba clean --all --yes \
    && install -d -o "$MAMBA_USER" /data
USER $MAMBA_USER

FROM python:3.14-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md schema.sql ./
COPY app app
RUN python -m venv /opt/towline && /opt/towline/bin/pip install --no-cache-dir .

FROM python:3.14-slim-bookworm AS base
RUN useradd --system --create-home --home-dir /srv/towline towline \
    && install -d -o towline -m 700 /srv/towline/state
COPY --from=build /opt/towline /opt/towline
ENV PATH=/opt/towline/bin:$PATH STATE_DIR=/srv/towline/state
WORKDIR /srv/towline
VOLUME /srv/towline/state
CMD ["towline", "run"]

# Add your jobs' programs here.
FROM base AS worker
RUN apt-get update && apt-get install --yes --no-install-recommends \
        ffmpeg fonts-dejavu-core libseccomp2 poppler-utils tesseract-ocr \
    && rm -rf /var/lib/apt/lists/*
ENV APP_ROLE=worker
USER towline

FROM base AS web
ENV APP_ROLE=web HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
USER towline
