# `auto` without the unlabelled images: the baseline for measuring their effect.
extends: auto
pseudo_labels: {rounds: 0}
