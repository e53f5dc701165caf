extends: rucs
stages:
  - {name: labels-only, method: supervised}
model: {boundary_enhancement: false}
