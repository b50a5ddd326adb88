"""Command lines for the JVM, tuned to start quickly."""

from harness.installed import CLASSES, JARS, OLD_JARS, TOOLS

CLASS_ARCHIVE = TOOLS / "classes.jsa"
_QUICK = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m", "-Xlog:disable"]


def java(main: str, *, log_level: str = "warn", write_archive: bool = False) -> list[str]:
    """With `write_archive`, the JVM saves the classes that it loaded, for later ones to map."""
    archive = "ArchiveClassesAtExit" if write_archive else "SharedArchiveFile"
    # An archive can be written only from jars, and fits any class path that begins with the same ones.
    class_path = f"{JARS}/*" if write_archive else f"{JARS}/*:{CLASSES}"
    return [
        "java",
        *_QUICK,
        *([f"-XX:{archive}={CLASS_ARCHIVE}"] if write_archive or CLASS_ARCHIVE.exists() else []),
        "-Dfile.encoding=UTF-8",
        f"-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}",
        *["-cp", class_path, main],
    ]


def old_java(main: str) -> list[str]:
    """With the jars of Kafka 2.7."""
    return ["java", *_QUICK, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{OLD_JARS}/*", main]
