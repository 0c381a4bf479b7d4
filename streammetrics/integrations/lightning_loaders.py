"""The loaders of the evaluation that Lightning is running. No other module uses Lightning's private names."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from streammetrics.core.loaders import UnknownLayoutError


class EvaluationLoaders(NamedTuple):
    loaders: list[Any]
    batch_limits: list[float]  # of each loader
    structure: Any = None  # If each step has a batch from every loader: the dicts and lists that hold the loaders.

    @classmethod
    def from_trainer(cls, trainer: Any) -> "EvaluationLoaders":
        """Raises `UnknownLayoutError` if Lightning's private attributes have changed and the public are ambiguous."""
        try:
            combined_loader = trainer._active_loop._combined_loader
            structure = None if combined_loader._mode == "sequential" else combined_loader.iterables
            return cls(combined_loader.flattened, combined_loader.limits, structure)
        except AttributeError:
            return cls._from_public_names(trainer)

    @classmethod
    def _from_public_names(cls, trainer: Any) -> "EvaluationLoaders":
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        # After fit(), val_dataloaders are those of the fit.
        is_stale = trainer.state.fn == "validate" and trainer.train_dataloader is not None
        if is_stale or not hasattr(loader, "batch_sampler"):
            raise UnknownLayoutError("this version of Lightning does not show which loader each batch is from")
        return cls([loader], [len(loader)])

    def split_batch(self, batch: Any) -> Iterator[Any]:
        """Yield each loader's batch from the combined `batch`, which has the same structure as the loaders."""
        return self._split_by_structure(batch, self.structure)

    def _split_by_structure(self, batch: Any, structure: Any) -> Iterator[Any]:
        if any(structure is loader for loader in self.loaders):
            yield batch
        else:
            for key in structure if isinstance(structure, Mapping) else range(len(structure)):
                yield from self._split_by_structure(batch[key], structure[key])
