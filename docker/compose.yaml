# docker compose -f docker/compose.yaml up tiny    the demonstration model on the CPU, no download
# docker compose -f docker/compose.yaml up nano    Cosmos3-Nano on 4 NVIDIA GPUs
# docker compose -f docker/compose.yaml up pair    two tiny servers with one queue of jobs, behind nginx
name: mstar

x-server: &server
  # --no-auth rests on this address: set MSTAR_API_KEY, which then applies, before you publish it more widely.
  ports: ["127.0.0.1:8000:8000"]
  environment: [MSTAR_API_KEY, HF_TOKEN] # passed on only where they are set
  volumes: ["cache:/cache", "results:/results"]
  shm_size: 8gb # NCCL and the CPU ranks need more than Docker's 64 MB
  stop_grace_period: 960s # drain_timeout_s is 900
  restart: on-failure:3
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  tiny: &tiny
    <<: *server
    image: mstar:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [TORCH_VARIANT=cpu, TORCH_INDEX_URL]
    command: [serve, cosmos3_demo, --host, 0.0.0.0, --port, "8000", --no-auth, --allowed-hosts, localhost]

  nano:
    <<: *server
    profiles: [cuda]
    image: mstar:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [TORCH_VARIANT=cuda, TORCH_INDEX_URL, GUARDRAIL=cosmos_guardrail]
    command: [serve, cosmos3_nano_tp2_sp2, --device, cuda, --host, 0.0.0.0, --port, "8000",
              --no-auth, --allowed-hosts, localhost]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 4, capabilities: [gpu]}]

  # On one host, the volume is all that they need to share. Restart them in turn, and no job is lost.
  first: {<<: *tiny, profiles: [pair], ports: []}
  second: {<<: *tiny, profiles: [pair], ports: []}
  pair:
    profiles: [pair]
    image: nginx:stable-alpine
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on: [first, second]

volumes:
  cache:
  results:
