"""`knowmat compute --classes top5` beside a plain script: `python -m benchmarks.folder [MODEL]`.

Each is a process of its own, timed from start to finish over the 200 photographs.
"""

import subprocess
import sys
import tempfile
import time

from benchmarks.models import data_folder

SCRIPT = """
import pathlib, sys, timm, torch
from PIL import Image

name, folder, out = sys.argv[1:]
model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
for file in sorted(pathlib.Path(folder).glob("*/*.JPEG")):
    x = transform(Image.open(file).convert("RGB"))[None].requires_grad_()
    top = model(x)[0].topk(5).values
    rows = [torch.autograd.grad(logit, x, retain_graph=True)[0] for logit in top]
    torch.save(torch.cat(rows) * x.detach(), f"{out}/{file.stem}.pt")
"""


def seconds(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments), out], check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    name, folder = (sys.argv[1:] or ["resnet18.a1_in1k"])[0], data_folder() / "imagenet200"
    ours = seconds("-m", "knowmat", "compute", f"timm:{name}", folder, "--classes", "top5", "-o")
    theirs = seconds("-c", SCRIPT, name, folder)
    print(f"knowmat {ours:.1f} s, the script {theirs:.1f} s: {theirs / ours:.2f}×")
