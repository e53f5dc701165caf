extends: mean-teacher
model: {boundary_enhancement: false}
