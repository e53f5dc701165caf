#!/usr/bin/env python3
"""`raypipe train` as a Ray job: ray job submit --working-dir . -- jobs/self_train.py DATA --out RUN"""

from raypipe.cli import job

if __name__ == "__main__":
    job("train")
