"""Training methods and their registry. A method computes named losses from batches; the training loop does the rest."""

from raypipe.methods.base import Method
from raypipe.methods.mean_teacher import MeanTeacher
from raypipe.methods.pseudo_labels import PseudoLabels
from raypipe.methods.pseudo_labels_only import PseudoLabelsOnly
from raypipe.methods.rucs import Rucs
from raypipe.methods.supervised import Supervised
from raypipe.methods.unimatch import UniMatch

METHODS: dict[str, type[Method]] = {
    "supervised": Supervised,
    "mean-teacher": MeanTeacher,
    "rucs": Rucs,
    "pseudo-labels": PseudoLabels,
    "pool-only": PseudoLabelsOnly,
    "unimatch": UniMatch,
}
