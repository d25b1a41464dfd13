# One image for both services. From the project's root: docker build -f deploy/Dockerfile -t runtally .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
# EXTRAS=postgres leaves out the agent programs, which accounting does not need.
ARG EXTRAS=all
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv
RUN python3 -m venv /opt/runtally
COPY . /source
# uv is for script nodes.
RUN /opt/runtally/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[${EXTRAS}]" uv

FROM ${BASE}
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates git openssh-client python3 tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --create-home runtally \
 && install -d -m 700 -o runtally -g runtally /var/lib/runtally \
 && git config --system user.name runtally \
 && git config --system user.email runtally@localhost
COPY --from=build /source/deploy/codex.toml /etc/codex/config.toml
COPY --from=build /opt/runtally /opt/runtally
ENV PATH=/opt/runtally/bin:/usr/local/bin:/usr/bin:/bin HOME=/home/runtally LANG=C.UTF-8
USER 10001:10001
WORKDIR /home/runtally
# tini reaps the processes that nodes leave behind, and passes SIGTERM on.
ENTRYPOINT ["tini", "--", "runtally"]
CMD ["--help"]
