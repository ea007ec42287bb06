# Stands in for the official PostgreSQL image where no registry can be reached: the same user id, and the programs on PATH.
ARG BASE_IMAGE=localhost/base:local
FROM ${BASE_IMAGE}
# hadolint ignore=DL3008
RUN groupadd --gid 999 postgres && useradd --uid 999 --gid 999 postgres \
    && apt-get update && apt-get install -y --no-install-recommends postgresql-15 && rm -rf /var/lib/apt/lists/*
ENV PATH=/usr/lib/postgresql/15/bin:/usr/bin:/bin
USER 999
