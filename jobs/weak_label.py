#!/usr/bin/env python3
"""`raypipe weak-label` as a Ray job: ray job submit --working-dir . -- jobs/weak_label.py IMAGES --out DATA"""

import sys

from raypipe.cli import main

if __name__ == "__main__":
    main(["weak-label", *sys.argv[1:]])
