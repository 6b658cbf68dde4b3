"""What a trainer is started with."""

from lorimer.core.records import Record
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.loading.source import locate_model
from lorimer.training.settings import TrainConfig

# A saved state is whole once it has this file.
STATE_INDEX = "state.json"


class Brief(Record):
    """`store`, `model` and the KL term's `reference` are locations. `revision` is for Hugging Face.

    `origin` still says where `model` came from once it has been fetched. An adapter names that as its base.
    """

    store: str
    model: str
    reference: str | None = None
    revision: str | None = None
    origin: WeightsRef | None = None
    settings: TrainConfig
    temperature: float
    context_tokens: int

    def fetched(self) -> "Brief":
        """With its models on this machine, once for all the ranks there."""
        places = {"model": self.model, "reference": self.reference}
        return self.model_copy(
            update={name: one and str(locate_model(one, self.revision)) for name, one in places.items()}
        )
