"""Lets ``python -m temporal_threads.cli`` run the command line."""

from temporal_threads.cli import main

if __name__ == "__main__":
    main()
