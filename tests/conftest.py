import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
from hypothesis import HealthCheck, settings

from knowmat.contract import probed

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores; the variable reaches the processes that tests start.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    probed.forget()


@pytest.fixture(scope="session")
def data():
    """The folder of real photographs, CIFAR-10 and image files."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("KNOWMAT_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no test data: set KNOWMAT_TEST_DATA to the folder that holds it")
    return folder


@pytest.fixture(scope="session")
def photos(data):
    return sorted((data / "imagenet200").glob("*/*.JPEG"))


@pytest.fixture(scope="session")
def hub():
    """For tests that download a model: skips them if the Hugging Face hub does not answer."""
    url = huggingface_hub.hf_hub_url("timm/resnet18.a1_in1k", "config.json")
    try:
        huggingface_hub.get_hf_file_metadata(url)
    except Exception as error:  # Offline mode, DNS, proxies and the hub each raise their own.
        pytest.skip(f"the Hugging Face hub cannot be reached ({type(error).__name__})")
