# On top of compose.yaml: one worker for each NVIDIA GPU of the host.
services:
  slotpool:
    image: slotpool:cuda
    build: {dockerfile: deploy/docker/Dockerfile.cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
