#!/usr/bin/env python3
"""`raypipe tune` as a Ray job: ray job submit --working-dir . -- jobs/tune.py DATA --space FILE --out DIR"""

from raypipe.cli import job

if __name__ == "__main__":
    job("tune")
