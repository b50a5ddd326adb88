# Three nodes for development, with no logins. Clients on this machine use localhost:19092, and other containers use
# abreast-1:19092. docs/containers.md says how to build the image and start them.
name: abreast

x-node: &node
  image: abreast
  pull_policy: never
  restart: on-failure
  stop_grace_period: 1m
  healthcheck:
    test: [CMD, abreast, cluster, status]
    interval: 10s

x-settings: &settings
  ABREAST_CLUSTER_SECRET: ${ABREAST_CLUSTER_SECRET:?set it to the output of openssl rand -hex 32}
  ABREAST_AS_NODE: "true"
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@abreast-1:9093,2@abreast-2:9093,3@abreast-3:9093
  KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT
  KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
  KAFKA_DEFAULT_REPLICATION_FACTOR: 3
  KAFKA_MIN_INSYNC_REPLICAS: 2

services:
  abreast-1:
    <<: *node
    hostname: abreast-1
    ports: ["127.0.0.1:19092:9092"]
    volumes: ["data-1:/var/lib/kafka/data"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 1
      KAFKA_ADVERTISED_LISTENERS: INSIDE://abreast-1:19092,HOST://localhost:19092
  abreast-2:
    <<: *node
    hostname: abreast-2
    ports: ["127.0.0.1:29092:9092"]
    volumes: ["data-2:/var/lib/kafka/data"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: INSIDE://abreast-2:19092,HOST://localhost:29092
  abreast-3:
    <<: *node
    hostname: abreast-3
    ports: ["127.0.0.1:39092:9092"]
    volumes: ["data-3:/var/lib/kafka/data"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: INSIDE://abreast-3:19092,HOST://localhost:39092

volumes:
  data-1:
  data-2:
  data-3:
