# A manager, and replicas of one vendor. Change their number with `--scale replica=N`.
# The nodes speak plaintext on Compose's own network, and their ports are published on 127.0.0.1 only.

x-image: &image
  build:
    context: .
    args:
      PROFILE: ${CASELEDGER_PROFILE:-release}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *image
  restart: unless-stopped
  healthcheck:
    test: [CMD, caseledger, health, --ready]
    interval: 2s
    timeout: 5s
    start_period: 5m

x-environment: &environment
  CASELEDGER_DATA: /data
  CASELEDGER_IDENTITY: /identity
  CASELEDGER_PLAINTEXT: "true"

services:
  # The only service that sees the master keys.
  keys:
    <<: *image
    command: [make-keys]
    network_mode: none
    volumes:
      - master-keys:/keys/master
      - manager-identity:/keys/manager
      - vendor-identity:/keys/vendor
      - manifests:/manifests

  manager:
    <<: *node
    command: [case-manager]
    environment:
      <<: *environment
      CASELEDGER_LISTEN: 0.0.0.0:50051
      CASELEDGER_ENROL: /manifests/vendor.json
    ports:
      - 127.0.0.1:${CASELEDGER_PORT:-50051}:50051
    volumes:
      - manager-data:/data
      - manager-identity:/identity:ro
      - manifests:/manifests:ro
    depends_on:
      keys:
        condition: service_completed_successfully

  replica:
    <<: *node
    command: [case-replica]
    deploy:
      replicas: 2
    environment:
      <<: *environment
      # Each replica takes a folder of its own in the one volume. An empty one catches up by itself.
      CASELEDGER_DATA: /replicas
      CASELEDGER_DATA_POOL: "true"
      CASELEDGER_LISTEN: 0.0.0.0:50052
      CASELEDGER_SERVER: http://127.0.0.1:50052
      CASELEDGER_MANAGER: http://manager:50051
      CASELEDGER_MANAGER_MANIFEST: /manifests/manager.json
    ports:
      - 127.0.0.1::50052
    volumes:
      - replica-data:/replicas
      - vendor-identity:/identity:ro
      - manifests:/manifests:ro
    depends_on:
      keys:
        condition: service_completed_successfully

volumes:
  master-keys:
  manager-identity:
  vendor-identity:
  manifests:
  manager-data:
  replica-data:
