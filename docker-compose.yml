# The full stack on real services, for one spec. docs/compose.md says how to start it.
name: twotower

x-private: &private
  DO_NOT_TRACK: "true"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_ENABLE_AI_GATEWAY: "false"
  MLFLOW_MODEL_CATALOG_URI: ""
  MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
  MLFLOW_UV_AUTO_DETECT: "false"
  RAY_ENABLE_UV_RUN_RUNTIME_ENV: "0"
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: disabled

x-s3: &s3
  AWS_ACCESS_KEY_ID: twotower
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?make .env with deploy/make-env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:9000

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_TOKEN:?}

x-settings: &settings
  <<: [*private, *s3]
  MLFLOW_TRACKING_URI: http://mlflow:5000
  TWOTOWER_FEAST_REGISTRY: postgresql+psycopg://postgres:${POSTGRES_PASSWORD:?}@postgres:5432/feast
  TWOTOWER_HOME: /home/twotower/cache
  TWOTOWER_MILVUS_TOKEN: root:${MILVUS_PASSWORD:?}
  TWOTOWER_MILVUS_URI: http://milvus:19530
  TWOTOWER_REDIS_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
  TWOTOWER_STORAGE_URI: s3://twotower/training

x-checks: &checks
  interval: 15s
  timeout: 30s
  start_period: 2m

x-service: &service
  restart: unless-stopped
  logging: {driver: local}  # Unlike the default one, it rotates.

x-twotower: &twotower
  <<: *service
  build: {context: ., target: twotower, args: {TORCH_BUILD: "${TORCH_BUILD:-cpu}"}}
  user: "1000"
  init: true

x-airflow: &airflow
  <<: *twotower
  env_file: [{path: sources.env, required: false}]
  environment:
    <<: [*ray, *settings]
    AIRFLOW_HOME: /state/airflow
    AIRFLOW__API__BASE_URL: http://127.0.0.1:8080
    AIRFLOW__API__ENABLE_SWAGGER_UI: "false"
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "false"
    AIRFLOW__CORE__DAGS_FOLDER: /dags
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow:8080/execution/
    AIRFLOW__CORE__HOSTNAME_CALLABLE: socket.gethostname
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__PARALLELISM: "4"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://postgres:${POSTGRES_PASSWORD:?}@postgres:5432/airflow
    RAY_ADDRESS: http://ray-head:8265
    TWOTOWER_AIRFLOW_KEEP_DAYS: "30"
    TWOTOWER_HOME: /state
    TWOTOWER_MLFLOW_UI: http://127.0.0.1:5000
    TWOTOWER_SPECS: /project/${SPEC:?}
  volumes:
    - state:/state
    - &project ${PROJECT:?}:/project:ro
  depends_on:
    airflow-database: {condition: service_completed_successfully}

# A replica's home is in its container, and is only a cache.
x-replica: &replica
  <<: *twotower
  environment:
    <<: *settings
    TWOTOWER_API_KEY: ${API_KEY:?}
  volumes: [*project]
  depends_on:
    milvus: {condition: service_healthy}
    mlflow: {condition: service_healthy}
    redis: {condition: service_healthy}

services:
  postgres:
    <<: *service
    image: postgres:15.14-bookworm
    user: postgres
    command: [postgres, -p, "5432", -h, 0.0.0.0]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./deploy/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *checks
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432"]

  redis:
    <<: *service
    image: redis:7.4.6-bookworm
    user: redis
    # Live events are acknowledged only once they are on disk.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --requirepass, "${REDIS_PASSWORD:?}",
              --appendonly, "yes", --appendfsync, always]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes: [redis:/data]
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  s3:
    <<: *twotower
    command: [rclone, serve, s3, /buckets, --addr, "0.0.0.0:9000"]
    environment:
      <<: *s3
      RCLONE_AUTH_KEY: '"twotower,${S3_SECRET:?}"'
      RCLONE_S3_ACCESS_KEY_ID: twotower
      RCLONE_S3_SECRET_ACCESS_KEY: ${S3_SECRET:?}
      RCLONE_S3_ENDPOINT: http://127.0.0.1:9000
      RCLONE_S3_PROVIDER: Rclone
    volumes: [buckets:/buckets]
    healthcheck:
      <<: *checks
      test: [CMD, rclone, mkdir, ":s3:twotower", --retries, "1", --low-level-retries, "1"]

  milvus:
    <<: *service
    build: {context: ., target: milvus}
    user: milvus
    command: [milvus, run, standalone]
    environment:
      COMMON_SECURITY_AUTHORIZATIONENABLED: "true"
      COMMON_SECURITY_DEFAULTROOTPASSWORD: ${MILVUS_PASSWORD:?}
      COMMON_STORAGETYPE: local
      DEPLOY_MODE: STANDALONE
      ETCD_CONFIG_PATH: /milvus/configs/etcd.yaml
      ETCD_DATA_DIR: /var/lib/milvus/etcd
      ETCD_USE_EMBED: "true"
    volumes:
      - milvus:/var/lib/milvus
      - ./deploy/etcd.yaml:/milvus/configs/etcd.yaml:ro
    healthcheck:
      <<: *checks
      test: [CMD, curl, --fail, "http://127.0.0.1:9091/healthz"]

  mlflow:
    <<: *twotower
    command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "1"]
    environment:
      <<: [*private, *s3]
      MLFLOW_ARTIFACTS_DESTINATION: s3://twotower/mlflow
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://postgres:${POSTGRES_PASSWORD:?}@postgres:5432/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:5000,localhost:5000
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, &get "import sys, urllib.request as r; r.urlopen(sys.argv[1])",
             "http://127.0.0.1:5000/health"]

  ray-head:
    <<: *twotower
    command: [ray, start, --block, --head, --node-ip-address, ray-head, --port, "6380",
              --dashboard-host, 0.0.0.0, --dashboard-port, "8265", --num-cpus, "1"]
    environment: &node
      <<: [*private, *s3, *ray]
    shm_size: 2gb
    healthcheck: &ray-health
      <<: *checks
      test: [CMD, ray, health-check, --address, "ray-head:6380"]

  ray-worker:
    <<: *twotower
    command: [ray, start, --block, --address, "ray-head:6380", --node-ip-address, ray-worker]
    environment: *node
    shm_size: 2gb
    depends_on:
      ray-head: {condition: service_healthy}
    healthcheck: *ray-health

  airflow-database:
    <<: *airflow
    restart: "no"
    command: [airflow, db, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  airflow:
    <<: *airflow
    command: [airflow, api-server, --host, 0.0.0.0, --port, "8080"]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *get, "http://127.0.0.1:8080/api/v2/version"]

  scheduler:
    <<: *airflow
    command: [python, -m, twotower.local.scheduler, --skip-serve-logs]
    depends_on:
      airflow: {condition: service_healthy}
      milvus: {condition: service_healthy}
      mlflow: {condition: service_healthy}
      ray-worker: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob]

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck:
      <<: *checks
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob]

  replica-1:
    <<: *replica
    command: [twotower, serve, "/project/${SPEC:?}", --host, 0.0.0.0, --port, "8011"]
    ports: ["127.0.0.1:8011:8011"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *get, "http://127.0.0.1:8011/healthz"]

  replica-2:
    <<: *replica
    command: [twotower, serve, "/project/${SPEC:?}", --host, 0.0.0.0, --port, "8012"]
    ports: ["127.0.0.1:8012:8012"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *get, "http://127.0.0.1:8012/healthz"]

  # It asks for no key, so it listens on a Unix socket that only the proxy can reach.
  feature-server:
    <<: *twotower
    command: [sh, -ec, 'repo=$$(twotower feast-repo "$$0"); exec feast -c "$$repo" serve "$$@"',
              "/project/${SPEC:?}", --host, "unix:/sockets/feast", --port, "6566",
              --max-requests, "0", --no-access-log]
    environment: *settings
    volumes: [*project, sockets:/sockets]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      s3: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *get, "http://api:6566/health"]

  api:
    <<: *twotower
    command: [haproxy, -db, -f, /deploy/haproxy.cfg]
    environment:
      API_KEY: ${API_KEY:?}
    volumes: [./deploy/haproxy.cfg:/deploy/haproxy.cfg:ro, sockets:/sockets]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:6566:6566"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, *get, "http://127.0.0.1:8000/healthz"]

volumes:
  buckets:
  milvus:
  postgres:
  redis:
  sockets:
  state:
