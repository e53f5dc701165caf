"""A small configuration of every registered architecture, for the contract tests."""

from raypipe.models import ARCHITECTURES
from raypipe.models.mit import MIT_STAGE_DEPTHS

DEFAULT_SMALL_ENCODER = "test_resnet"
SMALL_ENCODER_BY_ARCHITECTURE = {
    "deeplabv3": "resnet10t",  # with a smaller encoder it does not learn within the training test's steps
    "hrnet": "hrnet_w18_small",
    "light": "test_vit",
}


def create_network_config(architecture_name):
    """Return `NetworkSpec` arguments with a small encoder, and with boundary enhancement where it is supported."""
    network_class = ARCHITECTURES[architecture_name]
    encoder_name = None
    if network_class.default_encoder:
        encoder_name = SMALL_ENCODER_BY_ARCHITECTURE.get(architecture_name, DEFAULT_SMALL_ENCODER)
    return {
        "architecture": architecture_name,
        "encoder": encoder_name,
        "boundary_enhancement": network_class.boundary_enhancement is not None,
    }


NETWORK_CONFIGS = [
    *(create_network_config(architecture_name) for architecture_name in ARCHITECTURES),
    {"architecture": "segformer", "encoder": "mit-b0"},
]
ENSEMBLE_CONFIG = {**create_network_config("segformer"), "members": 2}


def format_test_id(network_config):
    ensemble_suffix = "-ensemble" if "members" in network_config else ""
    return f"{network_config['architecture']}-{network_config['encoder']}{ensemble_suffix}"


def reduce_network_sizes(monkeypatch):
    """Use one block per stage in HRNet and MiT, and fewer channels in BE-UNet. Every stage and layer type remains."""
    from timm.models.hrnet import cfg_cls as hrnet_configs

    for stage_name in ("stage2", "stage3", "stage4"):
        stage_config = hrnet_configs["hrnet_w18_small"][stage_name]
        monkeypatch.setitem(stage_config, "num_blocks", (1,) * stage_config["num_branches"])
    monkeypatch.setitem(MIT_STAGE_DEPTHS, "mit-b0", (1, 1, 1, 1))
    monkeypatch.setattr("raypipe.models.be_unet.LEVEL_CHANNELS", (8, 12, 16, 24, 32))
