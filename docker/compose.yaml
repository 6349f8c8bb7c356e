# One launcher and WORKERS workers. cluster.sh sets the variables, runs this and takes it down again.
x-node: &node
  image: ${IMAGE:-gan-dist}
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  keys:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${BASE:-debian:bookworm-slim}
        USER_ID: ${USER_ID:-1000}
        GROUP_ID: ${GROUP_ID:-1000}
    command: keys
    volumes: ["keys:/keys"]

  worker:
    <<: *node
    command: worker
    deploy:
      replicas: ${WORKERS:-2}
    shm_size: 1gb
    depends_on:
      keys: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, node, healthy]
      interval: 5s
      timeout: 10s
      retries: 12
    volumes:
      - keys:/keys:ro
      - ${RUNS:-../runs}:/work/runs
      - ${DATA:-../gan_dist/data/sample}:/data:ro

  launcher:
    <<: *node
    entrypoint: [node, launcher]
    environment:
      SLOTS: ${SLOTS:-1}
      # Each container sees all of the host's cores, and not the other containers' ranks.
      TF_NUM_INTRAOP_THREADS: ${THREADS:-1}
    depends_on:
      worker: {condition: service_healthy}
    volumes: ["keys:/keys:ro"]

volumes:
  keys:
