# docker compose -f compose.yaml -f deploy/compose.cpu.yaml up
services:
  detectd:
    build:
      target: cpu
    image: detectd:cpu
    deploy: !reset null
