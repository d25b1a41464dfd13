# Two images, built from the project's root:
#   docker build -f deploy/Dockerfile -t runtally-services --target services .
#   docker build -f deploy/Dockerfile -t runtally .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --create-home runtally \
 && install -d -m 700 -o runtally -g runtally /var/lib/runtally
ENV PATH=/opt/runtally/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/home/runtally LANG=C.UTF-8
WORKDIR /home/runtally
# tini reaps the processes that nodes leave behind, and passes SIGTERM on.
ENTRYPOINT ["tini", "--", "runtally"]
CMD ["--help"]

# The libraries and our own code are separate layers, so that a new version is a small download.
FROM ${BASE} AS service-libraries
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3-venv
WORKDIR /source
COPY pyproject.toml constraints.txt ./
ENV UV_PYTHON=/opt/runtally UV_CONSTRAINT=constraints.txt UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
RUN python3 -m venv /opt/runtally \
 && python3 -m venv /opt/uv \
 && /opt/uv/bin/pip install -c constraints.txt uv \
 && /opt/uv/bin/uv pip install -r pyproject.toml --extra postgres

FROM service-libraries AS all-libraries
# uv is for script nodes.
RUN /opt/uv/bin/uv pip install -r pyproject.toml --extra all uv

FROM service-libraries AS code
COPY . .
RUN /opt/uv/bin/uv pip install --no-deps --prefix /code .

# For what runs no node. It has no agent program.
FROM system AS services
COPY --from=service-libraries /opt/runtally /opt/runtally
COPY --from=code /code /opt/runtally
USER 10001:10001

FROM system
RUN apt-get update \
 && apt-get install -y --no-install-recommends git openssh-client \
 && rm -rf /var/lib/apt/lists/* \
 && git config --system user.name runtally \
 && git config --system user.email runtally@localhost \
 && git config --system include.path /etc/runtally/git/config
COPY deploy/codex.toml /etc/codex/config.toml
COPY --from=all-libraries /opt/runtally /opt/runtally
COPY --from=code /code /opt/runtally
USER 10001:10001
