"""Starts brokers, tools and clients for the tests."""
