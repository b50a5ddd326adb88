"""Sends one script of requests to two brokers, and compares what they say."""
