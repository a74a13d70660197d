# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --scale worker=2
# Compose gives every replica the same devices, so each sees them all and claims one that is free.

x-gpu-worker: &gpu-worker
  image: shoal-gpu-worker # Not the name of the CPU's image, which may have been built already.
  pull_policy: build
  build:
    target: gpu-worker
  entrypoint: [claim-gpus, /cache/gpus, shoal]
  environment:
    SHOAL_DEVICE: cuda
    SHOAL_KV_CACHE_TOKENS: ${SHOAL_KV_CACHE_TOKENS:-} # The card is its own, so free memory decides.
    SHOAL_TENSOR_PARALLEL:
  shm_size: 2gb # For NCCL.
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  worker: *gpu-worker
  next-worker:
    <<: *gpu-worker
    image: shoal-gpu-next-worker # Two services cannot build under one name at once.
