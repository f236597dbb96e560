# Two managers that share a PostgreSQL database, in place of one with its own log:
#   docker-compose -p on-postgres -f docker-compose.yml -f docker-compose.postgres.yml up -d
# Only the managers are on the database's network, and its port is not published, so it has no password.

x-store: &store
  CASELEDGER_STORE: postgres://postgres@postgres/postgres?sslmode=disable

services:
  postgres:
    image: postgres:17-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      start_period: 1m
    networks: [database]
    volumes:
      - postgres-data:/var/lib/postgresql/data

  # It keeps its volume, and so refuses a project whose ledger is in the other store: one identity with two would fork.
  manager:
    environment: *store
    networks: [default, database]
    depends_on:
      postgres:
        condition: service_healthy

  second-manager:
    build:
      context: .
      args:
        PROFILE: ${CASELEDGER_PROFILE:-release}
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    command: [case-manager]
    healthcheck:
      test: [CMD, caseledger, health]
      interval: 2s
      timeout: 5s
      start_period: 5m
    environment:
      <<: *store
      CASELEDGER_DATA: /data
      CASELEDGER_IDENTITY: /identity
      CASELEDGER_PLAINTEXT: "true"
      CASELEDGER_LISTEN: 0.0.0.0:50051
    networks: [default, database]
    volumes:
      - second-manager-copy:/data
      - manager-identity:/identity:ro
    depends_on:
      manager:
        condition: service_healthy

  replica:
    environment:
      CASELEDGER_MANAGER: http://manager:50051,http://second-manager:50051

networks:
  database:
    internal: true

volumes:
  postgres-data:
  second-manager-copy:
