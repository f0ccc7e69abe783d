# PostgreSQL behind pgwlm, with Prometheus and Grafana. See docs/docker.md.
# The default passwords are for a trial on this machine. Set your own in .env before the first start.
name: pgwlm

x-health: &health
  interval: 2s
  timeout: 5s
  retries: 30

x-server: &server
  image: postgres:18
  shm_size: 512m
  healthcheck:
    <<: *health
    # Over TCP, because the image first runs a temporary server that has only a socket.
    test: [CMD, pg_isready, --host=127.0.0.1]

x-hba: &hba ./config/compose/pg_hba.conf:/etc/postgresql/pg_hba.conf:ro

x-locked-down: &locked-down
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-proxy: &proxy
  <<: *locked-down
  environment:
    PGWLM_UPSTREAM: postgresql://wlm_control@postgres:5432/pgwlm
    PGPASSWORD: ${CONTROL_PASSWORD:-control}
    PGWLM_LISTEN: 0.0.0.0:5439
    PGWLM_HTTP: 0.0.0.0:9439
    # Docker picks the network, and the gateway that published ports arrive from, in these ranges.
    PGWLM_ALLOW_FROM: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16
  stop_grace_period: 30s # longer than drain_timeout
  healthcheck:
    <<: *health
    test:
      - CMD
      - python
      - -c
      - import http.client as h; c = h.HTTPConnection("127.0.0.1:9439"); c.request("GET", "/readyz"); assert c.getresponse().status == 200

x-fleet-member: &fleet-member
  <<: *proxy
  profiles: [fleet]
  tmpfs: [/tmp]
  working_dir: /tmp
  # To log in to the replica as the client, the proxy asks for the password inside TLS.
  entrypoint: [sh, -ec]
  command:
    - >-
      openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=localhost
      -keyout key.pem -out cert.pem 2>/dev/null;
      exec pgwlm serve --config /etc/pgwlm/fleet.toml --tls-cert cert.pem --tls-key key.pem
      --fleet compose --replica postgresql://wlm_control@replica:5432/app
  volumes: ["./config/compose/fleet.toml:/etc/pgwlm/fleet.toml:ro"]
  depends_on:
    install: { condition: service_completed_successfully }
    replica: { condition: service_healthy }

services:
  postgres:
    <<: *server
    command: [postgres, -c, hba_file=/etc/postgresql/pg_hba.conf, -c, wal_keep_size=512MB]
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-postgres}
      APP_PASSWORD: ${APP_PASSWORD:-app}
      CONTROL_PASSWORD: ${CONTROL_PASSWORD:-control}
      REPLICATION_PASSWORD: ${REPLICATION_PASSWORD:-replication}
    volumes:
      - postgres:/var/lib/postgresql
      - *hba
      - ./config/compose/roles.sql:/docker-entrypoint-initdb.d/roles.sql:ro

  install:
    <<: *locked-down
    command: [install, --upstream, "postgresql://postgres@postgres:5432/pgwlm", --control-role, wlm_control]
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:-postgres}
    depends_on:
      postgres: { condition: service_healthy }

  pgwlm:
    <<: *proxy
    command: [serve, --config, /etc/pgwlm/pgwlm.toml]
    # The directory, not the file: an editor that replaces the file would leave the old one mounted.
    volumes: ["./config:/etc/pgwlm:ro"]
    ports: ["127.0.0.1:5439:5439", "127.0.0.1:9439:9439"]
    depends_on:
      install: { condition: service_completed_successfully }

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - prometheus:/prometheus
      - ./config/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./config/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *health
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pgwlm.json
    volumes:
      - ./config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./config/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    depends_on:
      prometheus: { condition: service_healthy }

  replica:
    <<: *server
    profiles: [fleet]
    user: postgres
    entrypoint: [sh, -ec]
    command:
      - >-
        test -s "$$PGDATA/PG_VERSION" || pg_basebackup --pgdata "$$PGDATA" --checkpoint fast
        --write-recovery-conf --dbname postgresql://replicator@postgres:5432/;
        exec postgres -c hba_file=/etc/postgresql/pg_hba.conf
    environment:
      PGDATA: /var/lib/postgresql/replica
      PGPASSWORD: ${REPLICATION_PASSWORD:-replication}
    # No named volume: `docker compose down` leaves no stale copy to start from.
    volumes: [/var/lib/postgresql, *hba]
    depends_on:
      postgres: { condition: service_healthy }

  pgwlm-a:
    <<: *fleet-member
    ports: ["127.0.0.1:5440:5439", "127.0.0.1:9440:9439"]

  pgwlm-b:
    <<: *fleet-member
    ports: ["127.0.0.1:5441:5439", "127.0.0.1:9441:9439"]

volumes:
  postgres:
  prometheus:
