# Laid over compose.yaml, this runs a worker on each of the machine's GPUs.
services:
  worker:
    image: flotilla:local-cuda
    build: {target: cuda}
    command: [worker, "--listen=0.0.0.0:7000", "--device=cuda"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
