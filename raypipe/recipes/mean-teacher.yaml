# `rucs` with one teacher view and no uncertainty weights.
extends: rucs
stages:
  - {name: mean-teacher, method: mean-teacher}
