"""timm's models keep their class names and preprocessing, however they are loaded."""

import json

import pytest
import timm
from PIL import Image
from timm.models._hub import save_for_hf

import knowmat as km
from tests.support import randomised, relative

PICTURE = Image.radial_gradient("L").convert("RGB").resize((70, 50))


@pytest.fixture
def folder(tmp_path):
    model = randomised(timm.create_model("test_resnet", num_classes=4))
    names = {"label_names": {0: "ant", 1: "bee", 3: "wasp"}}
    save_for_hf(model, tmp_path, model_config=names, safe_serialization=True)
    assert json.loads((tmp_path / "config.json").read_text())["label_names"]["3"] == "wasp"
    return tmp_path


def test_label_names_in_a_dict_with_a_gap(folder):
    held = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    for model in (f"timm:local-dir:{folder}", held):
        found = km.explain(model, PICTURE, target="wasp", size=32, mean=0.5)
        names = {"0": "ant", "1": "bee", "2": "class 2", "3": "wasp"}
        assert (found.target, found.matrix.provenance["class_names"]) == (3, names)


def test_a_timm_model_inside_transformers(folder):
    transformers = pytest.importorskip("transformers")
    settings = json.loads((folder / "config.json").read_text())
    settings["label_names"]["2"] = "fly"
    settings["label_names"] = dict(sorted(settings["label_names"].items()))
    settings.pop("model_args", None)  # transformers would pass the number of classes twice.
    (folder / "config.json").write_text(json.dumps(settings))
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    own = model(**processor(PICTURE)).logits[0]
    for found in (
        km.explain(model, PICTURE, processor=processor, target="wasp"),
        km.explain(f"hf:{folder}", PICTURE, target="wasp"),
    ):
        assert found.target == 3
        assert relative(found.matrix.logits, own[list(found.matrix.classes)]) < 1e-5
