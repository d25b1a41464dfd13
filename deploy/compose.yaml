# Both services and PostgreSQL on one machine. docs/deploy.md has the commands.
name: runtally

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:exec", "/home/runtally:exec,uid=10001,gid=10001,mode=0700"]
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/readyz')"]
    interval: 10s
    start_period: 30s
  depends_on:
    postgres: {condition: service_healthy}

x-environment: &environment
  RUNTALLY_DB: postgresql://runtally:${POSTGRES_PASSWORD:?set it to random hex digits}@postgres/runtally
  RUNTALLY_TOKEN: ${RUNTALLY_TOKEN:?set it to random hex digits}
  # The ports are published on loopback only, and the containers share a private network.
  RUNTALLY_ALLOW_PLAINTEXT: "1"

services:
  accounting:
    <<: *service
    image: runtally-services
    build: {context: .., dockerfile: deploy/Dockerfile, target: services}
    command:
      - serve
      - accounting
      - --listen=0.0.0.0:50052
      - --otlp-listen=0.0.0.0:4318
      - --status-listen=127.0.0.1:9090
    environment: *environment
    ports: ["127.0.0.1:50052:50052", "127.0.0.1:4318:4318"]

  executor:
    <<: *service
    image: runtally
    build: {context: .., dockerfile: deploy/Dockerfile}
    command:
      - serve
      - executor
      - --listen=0.0.0.0:50051
      - --status-listen=127.0.0.1:9090
      - --accounting=accounting:50052
      - --data-dir=/var/lib/runtally
      - --grace-seconds=60
    environment:
      <<: *environment
      CLAUDE_CONFIG_DIR: /var/lib/runtally/claude
      CODEX_HOME: /var/lib/runtally/codex
      CODEX_SQLITE_HOME: /home/runtally
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["workspaces:/var/lib/runtally"]
    stop_grace_period: 90s

  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: runtally
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to random hex digits}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=runtally]
      interval: 5s
    volumes: ["database:/var/lib/postgresql/data"]

volumes:
  database:
  workspaces:
