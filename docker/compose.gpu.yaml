# GPU=1 adds this file. A worker sees every GPU, so use WORKERS=1 and one slot a GPU.
services:
  keys:
    build:
      args:
        BASE: ${BASE:-nvidia/cuda:12.8.1-devel-ubuntu24.04}
        EXTRAS: cloud,cuda
        HOROVOD_FLAGS: --nccl
  worker:
    shm_size: 8gb
    ulimits:
      memlock: -1
    deploy:
      replicas: ${WORKERS:-1}
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
