extends: rucs
model: {boundary_enhancement: false}
