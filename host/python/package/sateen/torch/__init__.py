"""PyTorch modules whose parameters live on a Sateen job's servers."""

from sateen.torch._embedding import Embedding, EmbeddingBag
from sateen.torch._export import load_export
from sateen.torch._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "load_export"]
