"""Run the benchmarks named on the command line, or all of them."""

import argparse
import asyncio
import importlib
import pkgutil

import tests.benchmarks

NAMES = [
    module.name.removeprefix("bench_")
    for module in pkgutil.iter_modules(tests.benchmarks.__path__)
    if module.name.startswith("bench_")
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    for name in names:
        print(f"\n## {name}\n", flush=True)
        asyncio.run(importlib.import_module(f"tests.benchmarks.bench_{name}").main())
