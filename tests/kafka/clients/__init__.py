"""Kafka clients, each behind the same command line."""
