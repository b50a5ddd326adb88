"""Where `tests/kafka/run` has put things."""

import os
from pathlib import Path

SUITE = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", SUITE.parents[1] / "target"))
TOOLS = Path(os.environ.get("KAFKA_TOOLS_DIR", SUITE.parents[1] / "target/kafka"))
JARS = TOOLS / "jars"
OLD_JARS = TOOLS / "old-kafka"
ABREAST = Path(os.environ.get("ABREAST", TARGET / "debug/abreast"))
PRODUCE_JSON = ABREAST.parent / "examples/produce_json"
GO_CLIENTS = TOOLS / "bin/clients"
OLD_KAFKA_PYTHON = TOOLS / "kafka-python-2.0.2"
CLASSES = TOOLS / "classes"
