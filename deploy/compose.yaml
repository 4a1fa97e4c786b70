# Two aggregator replicas behind one address, on PostgreSQL and S3. See docs/scaling.md.
name: emberfl

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: emberfl
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?put S3_SECRET in deploy/.env}

x-replica: &replica
  build: {context: .., dockerfile: deploy/Dockerfile}
  command: [--advertise, "${ADDRESS:?put ADDRESS, as https://HOST:8470, in deploy/.env}"]
  environment:
    <<: *s3-credentials
    EMBERFL_DATABASE: postgresql://emberfl@postgres/emberfl
    EMBERFL_STORE: s3://emberfl/fleet?endpoint=http://s3:8333
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in deploy/.env}
  depends_on:
    postgres: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}
  ulimits: {nofile: 65536}
  cap_drop: [ALL]
  restart: unless-stopped

services:
  one:
    <<: *replica
    volumes: ["one:/state"]
  two:
    <<: *replica
    volumes: ["two:/state"]

  balancer:
    image: haproxy:3.2
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["8470:8470"]
    ulimits: {nofile: 131072}
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment: {POSTGRES_USER: emberfl, POSTGRES_PASSWORD: *password}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, emberfl]
      interval: 2s
      retries: 60
    restart: unless-stopped

  s3:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    command: server -s3 -ip=s3 -ip.bind=0.0.0.0 -master.telemetry=false
    environment: *s3-credentials
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60
    restart: unless-stopped

  bucket:  # SeaweedFS syncs a write only where it is told to.
    image: *seaweedfs
    entrypoint: [sh, -c]
    command:
      - |
        echo 's3.bucket.create -name emberfl' | weed shell -master s3:9333
        echo 'fs.configure -locationPrefix /buckets/emberfl/ -fsync -apply' | weed shell -master s3:9333
    depends_on:
      s3: {condition: service_healthy}

volumes:
  one:
  two:
  postgres:
  s3:
