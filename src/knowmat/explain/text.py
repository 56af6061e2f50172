"""What the questions about a whole text share."""

from collections.abc import Sequence
from typing import Any

from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.explain.question import Question, Scores, about, network_of
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded, spelled


class Text:
    """One text, or a pair, as the model takes it."""

    def __init__(self, model: LoadedModel, sample: Sample, texts: Sequence[str | None]) -> None:
        self.network, self._sample = network_of(model), sample
        given = [text for text in texts if text is not None]
        self.encoding = encoded(model.tokenizer, self.network, given, sample.name)
        self.inputs = {key: ids.to(self.network.device) for key, ids in self.encoding.items()}
        self.ids = self.encoding["input_ids"][0].tolist()
        self.tokens = spelled(model.tokenizer, self.ids)

    def question(self, read: Any, names: Any, readout: Readout | None = None) -> Question:
        return Question(
            Scores(self.network, read),
            self.inputs,
            names,
            about(self._sample, readout),
            {"input_ids": {"labels": tuple(self.tokens)}},
        )
