# docker compose -f compose.yaml -f compose.gpu.yaml up --build
# Needs the NVIDIA Container Toolkit on the host.
services:
  tokenloom:
    image: tokenloom:cuda
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
