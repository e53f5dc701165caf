#!/usr/bin/env python3
"""`raypipe retrain` as a Ray job: ray job submit --working-dir . -- jobs/retrain.py DATA --registry URI"""

from raypipe.cli import job

if __name__ == "__main__":
    job("retrain", "--registry")
