"""A job's settings as command-line flags, and a command line as a job's request."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from jobs.common.decorator import REQUESTS, build_request
from jobs.common.settings import JobSettings, LaunchSettings
from partitioning.io import InputError
from partitioning.io.settings import PartitionSettings, Settings, alternatives, choices, flag, repeatable
from pipeline.config.settings import ThresholdSettings, TrainSettings, WorkerSettings
from pipeline.nights.checks import CheckSettings

_COMMON = """preset epochs workers device predictions targets init_from overwrite config as_json help nodes edges schema
    id_column feature_columns label_column src_column dst_column date keep trials minutes"""
_TRAINING = "minutes patience max_steps batch_size batch_size_per_worker learning_rate warmup_steps schedule dropout "
_TRAINING += "input_dropout weight_decay metric class_weight inductive seed"
_OBJECTIVE = """objective task target_type positive_class horizon static relation walk_loss walk_length temperature
    negatives"""
_SECTIONS: dict[str, list[type[Settings]] | str] = {  # a flag is under the first that has it, by name or by class
    "Common options": _COMMON,
    "What to learn": _OBJECTIVE,
    "Tables": [PartitionSettings],
    "Training": _TRAINING,
    "Workers and machines": "sampler precision no_cuda_graph checkpoint_seconds lock_seconds",
    "The model": [TrainSettings],
    "Thresholds": [ThresholdSettings],
    "Checks": [CheckSettings],
}
_SHORT_HELP = 14  # so few flags need no headings


def by_section(command: str, options: Sequence[click.Parameter]) -> dict[str, list[click.Parameter]]:
    """Groups a command's options under headings, in the order in which they are shown."""
    options = [each for each in options if isinstance(each, click.Option)]
    if len(options) <= _SHORT_HELP:
        return {"Options": list(options)}

    def names(of: Sequence[type[Settings]] | str) -> list[str]:
        return of.split() if isinstance(of, str) else [field.name for each in of for field in dataclasses.fields(each)]

    sections: dict[str, list[str]] = {title: names(of) for title, of in _SECTIONS.items()} | {"Other options": []}
    sections["Common options"] += [
        each.name for each in dataclasses.fields(REQUESTS[command]) if each.default is dataclasses.MISSING
    ]
    sections["Workers and machines"] += [
        name for name in names([LaunchSettings, WorkerSettings]) if name not in names([JobSettings])
    ]
    titles = [
        next((title for title, known in sections.items() if each.name in known), "Other options") for each in options
    ]
    order = sorted(
        set(titles), key=lambda title: (title in ("Workers and machines", "Other options"), list(sections).index(title))
    )
    return {title: [each for each, its in zip(options, titles, strict=True) if its == title] for title in order}


def parameters(command: str) -> list[click.Parameter]:
    """Returns click's options and arguments for a command, the required ones first."""
    fields = sorted(dataclasses.fields(REQUESTS[command]), key=lambda field: field.default is not dataclasses.MISSING)
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
    return [*map(_parameter, fields), as_json]


def _parameter(field: dataclasses.Field[Any]) -> click.Parameter:
    """Returns click's parameter for a setting.

    Values stay text, since the request converts them and has the defaults.
    """
    if not field.kw_only:
        return click.Argument(
            [field.name], nargs=-1 if repeatable(field) else 1, required=field.default is dataclasses.MISSING
        )
    kind, text = alternatives(field.type)[0], field.metadata["help"]
    if kind is bool:
        return click.Option([flag(field.name)], is_flag=True, default=None, help=text)
    if field.default is dataclasses.MISSING:
        text += " [required]"
    elif field.default not in (None, ()):
        text += (
            f" [default: {','.join(map(str, field.default)) if isinstance(field.default, tuple) else field.default}]"
        )
    metavar = "|".join(choices(field)) or field.metadata["metavar"] or "N"
    return click.Option([flag(field.name), field.name], metavar=metavar, help=text, multiple=True)


def arguments(command: str, given: dict[str, Any]) -> dict[str, Any]:
    """Turns what click parsed into the keyword arguments of the command's function."""
    values = {}
    for field in dataclasses.fields(REQUESTS[command]):
        if (value := given[field.name]) in (None, ()):
            continue
        if isinstance(value, tuple) and not repeatable(field):
            if len(set(value)) > 1:
                raise click.UsageError(f"{flag(field.name)} is given more than once.")
            value = value[0]
        values[field.name] = value
    return values


def parse(command: Sequence[str]) -> Any:
    """Returns the request that a command line makes, so that a mistake in it is refused before it reaches a cluster."""
    if (name := command[0]) not in REQUESTS:
        raise InputError(f"'{name}' is no command to submit. Give one after --, such as: -- train --graph ...")
    try:
        given = click.Command(name, params=parameters(name)).make_context(name, list(command[1:])).params
        return build_request(REQUESTS[name], (), arguments(name, given))
    except click.ClickException as error:
        raise InputError(f"{name}: {error.format_message()}") from None
