# A whole host: Caddy, the web, Postgres and MinIO. docs/containers.md says how to start it.
name: towline

x-jobs: &jobs
  type: bind
  source: ./jobs.toml
  target: /srv/towline/jobs.toml
  read_only: true

services:
  proxy:
    image: caddy:2
    restart: unless-stopped
    ports: ["80:80", "443:443"]
    environment:
      TOWLINE_HOST: ${TOWLINE_HOST:?set it in .env to this host's public name}
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    networks:
      default:
        aliases: ["${TOWLINE_HOST}"] # So that a worker here need not go out and back in.

  web:
    build: { context: ../.., dockerfile: ops/container/Dockerfile, target: web }
    restart: unless-stopped
    init: true
    stop_grace_period: 60s
    depends_on:
      postgres: { condition: service_healthy }
      minio: { condition: service_started }
    env_file: .env # For further settings, and the secrets that jobs.toml names.
    environment:
      DATABASE_URL: postgresql://towline:${POSTGRES_PASSWORD}@postgres:5432/towline
      API_TOKEN: ${API_TOKEN:?set it in .env}
      ADMIN_TOKEN: ${ADMIN_TOKEN:?set it in .env}
      WORKER_TOKEN: ${WORKER_TOKEN:?set it in .env}
      WEB_API_BASE: https://${TOWLINE_HOST} # For `towline doctor`.
      # Its port is not published, so only these containers reach it.
      TRUSTED_PROXIES: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16
      FILESYSTEM_DISK: s3
      S3_BUCKET: towline-files
      S3_ENDPOINT_URL: http://minio:9000
      S3_WORKER_ENDPOINT_URL: https://${TOWLINE_HOST}
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: towline
      AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD}
    volumes: [*jobs]

  worker:
    profiles: [worker]
    build: { context: ../.., dockerfile: ops/container/Dockerfile, target: worker }
    restart: unless-stopped
    init: true # Reaps what jobs leave behind.
    stop_grace_period: 140s # WORKER_GRACE_SECONDS, and 40 s to stop what is left and report it.
    depends_on: [proxy, web]
    environment:
      WEB_API_BASE: https://${TOWLINE_HOST}
      WORKER_TOKEN: ${WORKER_TOKEN}
      WORKER_NAME: compose
    volumes:
      - *jobs
      - spool:/srv/towline/state

  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256m
    stop_grace_period: 60s
    environment:
      POSTGRES_USER: towline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    healthcheck:
      # By TCP, since the server that first creates the database listens on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, towline]
      interval: 2s
      retries: 30
    volumes:
      - database:/var/lib/postgresql/data

  minio:
    build: { context: ../.., dockerfile: ops/container/Dockerfile, target: minio }
    restart: unless-stopped
    # A folder at the top of its data is a bucket.
    command: [sh, -c, "mkdir -p /data/towline-files && exec minio server /data --address :9000"]
    environment:
      MINIO_ROOT_USER: towline
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?set it in .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes:
      - files:/data

volumes:
  certificates:
  database:
  files:
  spool:
