#!/usr/bin/env python3
"""`raypipe predict` as a Ray job: ray job submit --working-dir . -- jobs/predict.py RUN IMAGES --out DIR"""

import sys

from raypipe.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
