# docker compose up                         the server on 127.0.0.1:8500, and a load test beside it
# docker compose --profile monitoring up    also Prometheus on 127.0.0.1:9090 and Grafana on 127.0.0.1:3000
# docker compose --profile replicas up      also two replicas behind Envoy on 127.0.0.1:8510
name: batchloom

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# The image is only ever built here. Its name must not be looked up in a registry.
x-batchloom: &batchloom
  <<: *confined
  build: .
  pull_policy: build
  stop_grace_period: 30s # Longer than the server's drain.

services:
  server:
    <<: *batchloom
    command:
      - serve
      - --listen=unix:/run/batchloom/grpc.sock
      - --shared-memory-dir=/run/batchloom
      # Published ports arrive on the container's own interface. The host offers them on loopback only.
      - --listen=0.0.0.0:8500
      - --http-listen=0.0.0.0:8501
      - --allow-plaintext
    ports: ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    volumes: ["shared:/run/batchloom"]
    healthcheck:
      test: [CMD, batchloom, health, --target=unix:/run/batchloom/grpc.sock]
      interval: 5s
      timeout: 5s
      start_period: 30s

  load:
    <<: *batchloom
    command:
      - load
      - --target=unix:/run/batchloom/grpc.sock
      - --shape=1,50000 # Large enough to go through shared memory.
      - --concurrency=1,16,64
      - --duration=5
      - --max-error-rate=0
    network_mode: none
    volumes: ["shared:/run/batchloom"]
    healthcheck: {disable: true}
    depends_on:
      server: {condition: service_healthy}

  replica:
    <<: *batchloom
    profiles: [replicas]
    command:
      - serve
      - --listen=0.0.0.0:8500
      - --http-listen=0.0.0.0:8501
      - --allow-plaintext
      - --max-connection-age-seconds=60
      - --drain-delay-seconds=2 # For Envoy's health check to notice.
    deploy: {replicas: 2}

  envoy:
    <<: *confined
    profiles: [replicas]
    image: envoyproxy/envoy:distroless-v1.40.2
    user: "10001:10001"
    command: [--config-path, /etc/envoy/envoy.yaml, --disable-hot-restart]
    ports: ["127.0.0.1:8510:8500"]
    volumes: ["./deploy/envoy/envoy.yaml:/etc/envoy/envoy.yaml:ro"]
    depends_on:
      replica: {condition: service_healthy}

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this host may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/batchloom.json
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    volumes:
      - ./deploy/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/batchloom.yaml:ro
      - ./deploy/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/batchloom.yaml:ro
      - ./deploy/grafana/batchloom.json:/etc/grafana/dashboards/batchloom.json:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

volumes:
  # The socket, and the files through which large tensors pass.
  shared:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1g,uid=10001,gid=10001,mode=0770"}
  prometheus:
  grafana:
