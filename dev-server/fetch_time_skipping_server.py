"""Put Temporal's time-skipping server into the virtual environment that runs this script.

It is built from its makers' Maven artifact, which runs on any processor that has Java.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

NAME = "temporal-test-server"
SOURCES = Path(__file__).parent / "time-skipping"
# A server lives for one test, so it is tuned to start quickly.
JAVA_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")


def find(program: str) -> str:
    found = shutil.which(program)
    if found is None:
        sys.exit(
            f"error: the time-skipping server needs {program}: install Maven and a JDK of version "
            "11 or later, such as Debian's maven and default-jdk-headless"
        )
    return found


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        sys.exit(f"error: {command[0]} exited with status {status}")


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("error: run this script with the Python of a virtual environment")
    maven, compiler, java = map(find, ("mvn", "javac", "java"))
    folder, target = Path(sys.prefix, NAME), Path(sys.prefix, "bin", NAME)
    shutil.rmtree(folder, ignore_errors=True)
    print("Getting Temporal's time-skipping server with Maven", flush=True)
    copy = ("dependency:copy-dependencies", f"-DoutputDirectory={folder}")
    run(maven, "--quiet", "--batch-mode", "--file", SOURCES / "pom.xml", *copy)
    classes = ("-cp", f"{folder}:{folder}/*")
    run(compiler, *classes, "-d", folder, SOURCES / "OnLoopback.java")
    command = shlex.join([java, *JAVA_OPTIONS, *classes, "OnLoopback"])
    target.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    target.chmod(0o755)


if __name__ == "__main__":
    main()
