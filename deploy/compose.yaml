# Serves deploy/models/model.joblib to clients that send the API key.
#
#   mkdir -p deploy/models && knnserve train table.csv --target COL -o deploy/models/model.joblib
#   CONTAINER_USER="$(id -u):$(id -g)" KNNSERVE_API_KEY=... \
#     docker compose -f deploy/compose.yaml up --build
#
# To enable /rows, also set KNNSERVE_WRITE_KEY and POSTGRES_PASSWORD, and add `--profile rows`.
name: knnserve

services:
  knnserve:
    build: ..
    image: knnserve
    # A model file inherits its table's permissions, so a private one needs its owner's UID.
    user: "${CONTAINER_USER:-10001:10001}"
    ports:
      # The service has no TLS. Expose it to other hosts through a proxy that terminates TLS.
      - "127.0.0.1:8000:8000"
      - "127.0.0.1:8001:8001"
    environment:
      KNNSERVE_API_KEY: ${KNNSERVE_API_KEY:?set it to the key that clients must send}
      KNNSERVE_GRPC_PORT: "8001"
      KNNSERVE_MODEL: /models/model.joblib
      KNNSERVE_WATCH: "true"
      KNNSERVE_ROW_STORE: ${POSTGRES_PASSWORD:+postgresql://knnserve@postgres/knnserve}
      KNNSERVE_WRITE_KEY:
      PGPASSWORD: ${POSTGRES_PASSWORD:-}
    depends_on:
      postgres:
        condition: service_healthy
        required: false
    volumes:
      # Mount the directory, because a file mount keeps the old inode when the file is replaced.
      - ./models:/models:ro
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    mem_limit: 1g
    stop_grace_period: 30s
    restart: unless-stopped

  # The row store. It publishes no port, so only the service above can reach it.
  postgres:
    image: postgres:17
    profiles:
      - rows
    environment:
      POSTGRES_USER: knnserve
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    volumes:
      - rows:/var/lib/postgresql/data
    healthcheck:
      # During initialization, a temporary server listens only on the Unix socket.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=knnserve"]
      interval: 2s
      retries: 30
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped

volumes:
  rows:
