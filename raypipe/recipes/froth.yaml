# A fast network that is trained on weak labels: Prokopov et al. 2025, doi:10.5220/0013181100003912
# The paper's other networks: --set model.architecture=hrnet, deeplabv3 or swin-unetr
extends: supervised
data: {clahe: true, scale: 1}  # most of these networks have coarse outputs, which would merge downsampled bubbles
model: {architecture: segformer}
