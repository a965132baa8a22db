"""The application object, and the parameter groups that commands share."""

from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from pcs_dask.cli.display import Terminal
from pcs_dask.options.base import Options
from pcs_dask.options.compute import Compute
from pcs_dask.options.conflicts import validate_given_options
from pcs_dask.options.exporting import Exporting
from pcs_dask.options.features import Features
from pcs_dask.options.job import Job
from pcs_dask.options.labels import LabelOptions
from pcs_dask.options.models import ModelOptions, Tagging
from pcs_dask.options.reading import ReadOptions
from pcs_dask.options.reduction import Reduction
from pcs_dask.options.training import FitOptions, Training
from pcs_dask.options.writing import Writing

if TYPE_CHECKING:
    from pcs_dask.storage.location import Location

app = App(
    name="pcs-dask",
    help="Turn images or wide vectors into small vectors, trained taggers and tags, on a laptop or a Dask cluster.",
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
    default_parameter=Parameter(negative=(), show_default=False, name_transform=lambda name: name.replace("_", "-")),
)


def make_group(title: str, negatable: bool = False) -> Parameter:
    """A switch whose value is remembered needs a --no- form."""
    return Parameter(name="*", group=title, negative=None if negatable else (), negative_none=())


ComputeOptions = Annotated[Compute | None, make_group("Cluster")]
ReadingOptions = Annotated[ReadOptions | None, make_group("Reading", negatable=True)]
LabelGroup = Annotated[LabelOptions | None, make_group("Labels")]
FitGroup = Annotated[FitOptions | None, make_group("Fitting")]
FeatureOptions = Annotated[Features | None, make_group("Features")]
ReductionOptions = Annotated[Reduction | None, make_group("Reduction")]
TrainingOptions = Annotated[Training | None, make_group("Training", negatable=True)]
ExportOptions = Annotated[Exporting | None, make_group("Export")]
WritingOptions = Annotated[Writing | None, make_group("Output", negatable=True)]
ModelGroup = Annotated[ModelOptions | None, make_group("Training", negatable=True)]
TaggingOptions = Annotated[Tagging | None, make_group("Tags")]
MULTIPLE = Parameter(consume_multiple=True)
Json = Annotated[bool, Parameter(help="Print one JSON object on stdout.")]
Split = Annotated[str | None, Parameter(help="Take only this split; several are joined by commas.")]
ImageKey = Annotated[str | None, Parameter(help="The column or WebDataset field of the images, if there are several.")]
Like = Annotated[str | None, Parameter(help="Apply the steps fitted in this store or model instead of fitting.")]


def parse_location(path: str) -> Location:
    from pcs_dask.storage.location import Location

    return Location.from_path(path)


def merge_options(*groups: Options | None) -> Job:
    """Merge groups of options; later ones win where they differ from the default."""
    given = ((f, getattr(group, f.name)) for group in groups if group for f in fields(group))
    job = Job(**{field.name: value for field, value in given if value is not field.default})
    validate_given_options(job)
    return job


def run_in_session(function: Callable[..., dict[str, Any]], job: Job, *paths: Any, **more: Any) -> dict[str, Any]:
    from pcs_dask.engine.session import Session

    with Session(job, Terminal()) as session:
        return function(*paths, job, session, **more)
