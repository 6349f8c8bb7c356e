# CPU: as it stands. CUDA: compose.gpu.yaml has the arguments. The base is Debian or Ubuntu, with Python 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates openssh-client openssh-server python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
ENV PATH=/opt/venv/bin:${PATH}

FROM system AS build
ARG EXTRAS=cloud
ARG HOROVOD_FLAGS=
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ make
COPY pyproject.toml constraints.txt README.md /src/
COPY models /src/models
COPY gan_dist /src/gan_dist
RUN python3 -m venv /opt/venv \
 && pip install --no-cache-dir -c /src/constraints.txt "/src[${EXTRAS}]" \
 && gan-dist install-horovod ${HOROVOD_FLAGS}

FROM system
COPY --from=build /opt/venv /opt/venv
COPY docker/node.sh /usr/local/bin/node
COPY docker/sshd_config /etc/ssh/sshd_config
COPY docker/ssh_config /etc/ssh/ssh_config
# The host user's ids, so that the run is theirs. sshd needs an account that has no password and is not locked.
ARG USER_ID=1000
ARG GROUP_ID=1000
RUN groupadd --non-unique --gid "${GROUP_ID}" gan \
 && sed -i "/^[^:]*:[^:]*:${USER_ID}:/d" /etc/passwd \
 && useradd --no-log-init --create-home --password '*' --uid "${USER_ID}" --gid gan gan \
 && install -d -o gan -g gan /keys /work /work/runs
USER gan
WORKDIR /work
ENTRYPOINT ["node"]
