# On top of compose.yaml: a GPU for each server.
services:
  context:
    build: {target: cuda}
    environment: {SPLITSERVE_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  generation:
    build: {target: cuda}
    environment: {SPLITSERVE_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
