"""PyTorch modules whose parameters live on a Sateen job's servers."""

from sateen.torch._collections import EmbeddingBagCollection, EmbeddingCollection, Keyed
from sateen.torch._embedding import Embedding, EmbeddingBag
from sateen.torch._loader import PieceLoader
from sateen.torch._optimizer import Optimizer
from sateen.torch._serving._export import load_export

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Keyed",
    "Optimizer",
    "PieceLoader",
    "load_export",
]
