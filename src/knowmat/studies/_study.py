"""What every study does alike: options, presets, the choice of inputs, the run and its files."""

import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from knowmat.core.about import __version__
from knowmat.core.arguments import whole
from knowmat.core.attempts import first_success
from knowmat.core.errors import InvalidInput, KnowmatError, warn
from knowmat.core.hashing import digest
from knowmat.core.progress import say
from knowmat.core.sample import Sample, at_any_scale, class_index
from knowmat.inputs import Inputs, open_inputs
from knowmat.inputs.reading import Columns
from knowmat.models.labels import own_labels
from knowmat.models.pixels import Attack
from knowmat.models.source import Source
from knowmat.report.blocks import Block, computed
from knowmat.runs.options import RunOptions
from knowmat.runs.runner import Run
from knowmat.runs.task_folder import TaskFolder
from knowmat.runs.tasks import Setup, Work
from knowmat.store import format_1
from knowmat.store.manifest import format_of
from knowmat.studies._models import sources
from knowmat.studies._result import Result, plain
from knowmat.studies._unchanged import check_attack, check_model, is_recorded, is_users

_PACKAGES = "torch torchvision timm transformers torchattacks numpy scipy scikit-learn POT"
_TRAINED_SHAPES = (1, 3, 32, 32), 10, False
_PAPER_CROP = {"size": (224, 224), "resize": (256, 256), "interpolation": "bilinear"}

PAIRS = "pairs"
"""The folder of attacked pairs inside a study's own, unless the caller names another."""

Row = dict[str, Any]


class Options(TypedDict, total=False):
    """The keywords that every study takes. docs/studies.md describes them."""

    out: str | os.PathLike[str] | None
    preset: str | None
    count: int | None
    seed: int
    weights: Any
    size: Any
    mean: Any
    std: Any
    layout: str | None
    label: str | int | None
    header: bool | None
    encoding: str | None
    sheet: str | int | None
    features: Columns | None
    ignore: Columns | None
    device: str | None
    workers: int | None
    scheduler: Any
    shard: tuple[int, int] | str | None
    progress: bool


def opened(inputs: Any, options: Mapping[str, Any]) -> Inputs:
    """The inputs, read as a study's options say."""
    reading: dict[str, Any] = {
        key: options.get(key)
        for key in ("layout", "label", "header", "encoding", "sheet", "features", "ignore")
    }
    return open_inputs(() if inputs is None else inputs, **reading)


def task_key(name: str, depends: Any, digits: int = 8) -> str:
    """`name` with a hash of the JSON value `depends`. Folders hold these, so they never change."""
    return f"{name} [{digest(depends)[:digits]}]"


def seed_from(*values: Any) -> int:
    return int(digest(values)[:8], 16)


class Study:
    """One run of a study, from its arguments to its `Result`.

        study = Study("name", models, inputs, options, default={"count": 20}, paper={...})
        with study.running({"steps": study.choose("steps", steps)}):
            found = {s.name: study.map(s.name, work, tasks, s.load) for s in study.sources}
        return study.finish(lead, samples, summary, blocks)

    Args:
        default, paper: the values of each preset. "models" stands in where the caller names none,
            and "count" is the number of inputs to use; without one, all are used.
        trains: the study makes its own model, so the inputs' labels are its classes.

    Attributes:
        sources: the models.
        samples: the chosen inputs, in their own order. A larger count keeps those of a smaller.
        version: the format of `out`.
        failed: name -> reason. A study adds the inputs that it left out of a task.
    """

    def __init__(
        self,
        name: str,
        models: Any,
        inputs: Any,
        options: Options,
        *,
        default: Mapping[str, Any],
        paper: Mapping[str, Any],
        trains: bool = False,
    ) -> None:
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise InvalidInput(f"{name} has no option {unknown[0]!r}. See docs/studies.md.")
        given: dict[str, Any] = dict(options)
        self.name, self.preset = name, given.get("preset")
        self.out = None if given.get("out") is None else Path(given["out"]).expanduser()
        # A study of pairs claims its own folder only when it ends.
        self.version = format_of(*([self.out, self.out / PAIRS] if self.out else []))
        if self.preset not in (None, "paper"):
            raise InvalidInput(f"The only preset is 'paper', not {self.preset!r}.")
        self._values = {**default, **(paper if self.preset else {})}
        self.seed = whole(given.get("seed", 0), "seed", 0)
        run_options = given.keys() & RunOptions.__annotations__.keys()
        self.run_options = RunOptions(**{key: given[key] for key in run_options})
        self.sources = self._choose_models(models, given)
        self._choose_inputs(inputs, given, () if trains else self.sources)
        self._defaults = {} if trains else self._said_defaults()
        self._digests: dict[int, tuple[Sample, str]] = {}
        self.settings: dict[str, Any] = {"seed": self.seed, "layout": given.get("layout")}
        self.failed: dict[str, str] = {}

    def choose(self, option: str, given: Any) -> Any:
        """The caller's value, or else the preset's."""
        return self._values.get(option) if given is None else given

    def rule(self, asked: str = "chord") -> str:
        """The rule to compute with, and to list in the settings: what `asked` means in `out`."""
        rule = format_1.rule_in(self.version, asked)
        if rule != asked and self.run_options.progress:
            say(format_1.resuming(self.out, rule))
        return rule

    def seed_for(self, *names: Any) -> int:
        """A seed for one task that depends on neither the shard nor the number of inputs."""
        return seed_from(self.seed, *names)

    def input_groups(self) -> dict[str, list[Sample]]:
        """The inputs in random twos, and one three if they are odd, for shuffled-pair controls."""
        groups = [self._shuffled[i : i + 2] for i in range(0, len(self._shuffled), 2)]
        if len(groups) > 1 and len(groups[-1]) == 1:
            groups[-2:] = [groups[-2] + groups[-1]]
        return {" and ".join(sample.name for sample in group): group for group in groups}

    @contextmanager
    def running(
        self, settings: Mapping[str, Any], attacks: Mapping[str, Attack] | None = None
    ) -> Iterator[None]:
        """The block in which `map` works. `settings` is all else that the results depend on.

        Args:
            attacks: those that the tasks run, so that an edit to one is noticed.
        """
        models = {source.name: self._identity(source) for source in self.sources}
        self.settings = plain({"models": models} | self.settings | dict(settings))
        # Settings are compared without regard to the order of keys, and this order matters.
        identity = self.settings | {"order": list(models)}
        with self.open_run(self.out, self.name, identity, attacks or {}, self.version) as self._run:
            yield
            self.wait()
            self._run.keeper.claim()
            if self.version > 1:  # A finished folder of format 1 is left as it is.
                self._run.keeper.keep_notes()

    @contextmanager
    def open_run(
        self,
        folder: Any,
        kind: str,
        settings: Mapping[str, Any],
        attacks: Mapping[str, Attack],
        version: int | None = None,
    ) -> Iterator[Run[TaskFolder]]:
        """A `Run` in `folder`, whose kept results come from these models and attacks."""
        with Run(TaskFolder(folder, kind, settings, version), self.run_options) as run:
            found = [check_model(run.keeper, s.load(), self._shuffled) for s in self.sources]
            shapes = next(filter(None, found), _TRAINED_SHAPES)
            for name, attack in attacks.items():
                if folder is not None and is_users(attack):
                    check_attack(run.keeper, name, attack, shapes)
            yield run

    def map(
        self,
        stage: str,
        work: Work,
        tasks: Mapping[str, Any],
        setup: Setup | None = None,
        *,
        depends: Any = None,
    ) -> dict[str, Any]:
        """name -> `work(setup(device), argument)`, for the tasks that have succeeded in any shard.

        A kept result is reused only if the samples in its argument (alone, or in lists and tuples)
        and in `depends` have the same content as before. A stage in which every task fails raises.
        """
        keys = self._keys(tasks, depends)
        pending = self._run.pending
        found = self._run.map(stage, work, {key: tasks[n] for key, n in keys.items()}, setup)
        for key, name in keys.items():
            self.note_failure(self._run, [f"{stage}: {key}"], f"{stage}: {name}")
        if tasks and not found and self._run.pending == pending:
            self._run.raise_failures()
        return {keys[key]: found[key] for key in found}

    def unchecked(self, stage: str, tasks: Mapping[str, Any]) -> Iterator[Any]:
        """The results that `map` would reuse, if no record of operations vouches for them."""
        if not all(is_recorded(self._run.keeper, source.load()) for source in self.sources):
            yield from self._run.keeper.finished(stage, self._keys(tasks, None)).values()

    def note_failure(self, run: Run, keys: Sequence[str], name: str) -> None:
        """Report the first of the tasks `keys` that failed, if any did, under a readable name."""
        if reasons := [run.failures.pop(key) for key in keys if key in run.failures]:
            run.failures[name] = self.failed[name] = reasons[0]

    def wait(self) -> None:
        """Call before a stage that needs every shard's results. Only the last shard gets past."""
        self._run.require_all_shards()

    def finish(
        self,
        lead: str,
        samples: Sequence[Mapping[str, Any]],
        summary: Mapping[str, Any],
        blocks: Sequence[Block],
    ) -> Result:
        """The result, written to the folder if there is one.

        Args:
            lead: the report's first paragraph: the question, and how to read the answer.
            samples: the rows of samples.csv.
            summary: JSON values, `Estimate`s and `Null`s.
        """
        settings = self.settings | {"preset": self.preset, "inputs": self._inputs}
        if format_1.is_paper(rule := settings.get("rule")):
            lead += f" These matrices follow rule {rule}, {format_1.PAPER_SLOPE}."
        result = Result(
            self.name,
            summary=plain(summary),
            samples=plain(samples),
            settings=settings,
            versions=_versions(),
            failed=self.failed,
            defaults=self._defaults,
            _lead=lead,
            _blocks=computed(blocks),
        )
        if self.out is not None:
            result.save(self.out)
        if self.failed:
            warn(
                f"The study leaves out {len(self.failed):,} inputs or tasks that failed.",
                UserWarning,
            )
        return result

    def _said_defaults(self) -> dict[str, str]:
        """What each model runs without, such as weights or normalisation."""
        found = {}
        for source in self.sources:
            prepared = first_success(source.load().prepare, self._shuffled)
            if prepared is not None and (notes := prepared.about.origin.defaults):
                found[source.name] = " ".join(notes)
                if self.run_options.progress:
                    say(f"{source.name}: {found[source.name]}")
        return found

    def _choose_models(self, models: Any, given: Mapping[str, Any]) -> list[Source]:
        crop = {}
        if models is None or (isinstance(models, list | tuple | Mapping) and not models):
            if "models" not in self._values:
                raise InvalidInput(
                    f"{self.name} needs a model, such as timm:resnet18.a1_in1k or net.py:build. "
                    "The preset 'paper' brings the paper's networks."
                )
            models = self._values["models"]
            crop = _PAPER_CROP if self.preset and given.get("size") is None else {}
        flags = {key: given.get(key) for key in ("size", "mean", "std")}
        found = sources(models, given.get("weights"), **flags)
        return [replace(source, preprocessing=crop) for source in found]

    def _choose_inputs(
        self, inputs: Any, given: Mapping[str, Any], models: Sequence[Source]
    ) -> None:
        every = opened(inputs, given)
        count = self.choose("count", given.get("count"))
        count = len(every) if count is None else whole(count, "count", 1)
        order = np.random.default_rng(self.seed).permutation(len(every))[:count].tolist()
        self._shuffled: list[Sample] = [every[i] for i in order]
        if self.version == 1:
            self._shuffled = at_any_scale(self._shuffled)
        for source in models:
            self._shuffled = list(own_labels(source.load(), self._shuffled))
        self.samples: list[Sample] = [self._shuffled[i] for i in np.argsort(order)]
        self._inputs = {"used": len(order), "of": len(every), "passed_over": len(every.skipped)}

    def _identity(self, source: Source) -> dict[str, Any]:
        model = source.load()
        if model.tokenizer is not None:
            raise InvalidInput(
                f"{source.name} takes texts, and the studies take images, arrays and tables."
            )
        return {"fingerprint": model.fingerprint, "preprocessing": model.preprocessing.as_json()}

    def _keys(self, tasks: Mapping[str, Any], depends: Any) -> dict[str, str]:
        common = self._content(depends)
        return {task_key(n, [common, self._content(a)]): n for n, a in tasks.items()}

    def _content(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._content(item) for item in value]
        if not isinstance(value, Sample):
            return None
        if id(value) not in self._digests:
            content = ""
            with suppress(KnowmatError):  # The task that reads it will fail, and say why.
                label = class_index(value.label if value.file else value.read().label)
                content = f"{value.name} {class_index(value.label)} {label} {value.digest()}"
            self._digests[id(value)] = value, content
        return self._digests[id(value)][1]


def _versions() -> dict[str, str]:
    versions = {"knowmat": __version__, "python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
