"""An ensemble of networks with the interface of a single network."""

from torch import Tensor, nn

from raypipe.models.spec import Network, NetworkSpec


class Ensemble(Network):
    """Averages its members' logits. They run sequentially, so only one member's activations are in memory."""

    def __init__(self, spec: NetworkSpec, members: list[Network]) -> None:
        super().__init__(spec)
        self.members = nn.ModuleList(members)
        self._networks = members  # ModuleList loses the element type

    def get_first_member(self) -> Network:
        return self._networks[0]

    def deepest_layer(self) -> nn.Module:
        return self.get_first_member().deepest_layer()

    def logits(self, images: Tensor) -> Tensor:
        logit_sum = self.get_first_member().logits(images).float()
        for member in self._networks[1:]:
            logit_sum = logit_sum + member.logits(images)
        return logit_sum / len(self._networks)


def merge_member_state_dicts(state_dicts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Merge the members' state dicts into that of an `Ensemble`. A single state dict is returned unchanged."""
    if len(state_dicts) == 1:
        return state_dicts[0]
    return {
        f"members.{member_index}.{key}": tensor
        for member_index, state_dict in enumerate(state_dicts)
        for key, tensor in state_dict.items()
    }
