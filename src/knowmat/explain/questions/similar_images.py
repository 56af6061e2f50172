"""Why an embedding model finds two images close."""

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.explain.pictures import image_sample, pixel_values
from knowmat.explain.question import Asked, Cosine, Kind, Question, about
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    if asked.image is None:
        raise InvalidInput(
            f"{model.name} compares two images. Give the second with --image (image= in Python)."
        )
    pair = {"first_pixel_values": sample, "second_pixel_values": image_sample(asked.image)}
    inputs = {key: pixel_values(model, own) for key, own in pair.items()}
    return Question(Cosine(model.module), inputs, Cosine.NAMES, about(sample), blurs=True)


KIND = Kind(ask, "image embedding", options={"image"})
