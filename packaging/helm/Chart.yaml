apiVersion: v2
name: abreast
description: A replicated log broker that serves Kafka's clients
version: 0.1.1
appVersion: 0.1.1
# Pods have the label with their index from this version.
kubeVersion: ">=1.28.0-0"
