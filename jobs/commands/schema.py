"""`sagepipe schema`: from a folder of tables to the draft of a schema."""

from jobs.common import JobSettings, Result, job
from partitioning.io import Folder, InputError, Location, listed, log, redacted, setting


class SchemaRequest(JobSettings):
    folder: Location = setting("Has a file or a folder for each table.", kw_only=False, metavar="FOLDER")
    out: Location = setting("The YAML file to write.", metavar="FILE")
    overwrite: bool = setting("Replace the --out file if it exists. Your edits in it are lost.", default=False)


@job(SchemaRequest)
def schema(request: SchemaRequest) -> Result:
    """Draft a schema for the tables in FOLDER: keys, references, times and features, with the reason for each guess.

    Examples:
      sagepipe schema shop --out schema.yaml
    """
    from partitioning.schema.draft.drafting import draft_schema
    from partitioning.schema.draft.writing import as_yaml

    out = Folder(request.out)
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is a folder. Give --out a file, such as schema.yaml.")
    if out.exists() and not request.overwrite:
        raise InputError(f"{out} exists, and may have your edits. Give another --out, or --overwrite to replace it.")
    draft = draft_schema(Folder(request.folder))
    home, _, name = out.url.rpartition("/")
    for entry in draft.entries.values():
        if "path" in entry.values:
            entry.values["path"] = _seen_from(home or "/", entry.values["path"])
    Folder(home or "/").write(name, as_yaml(draft).encode())
    static = [name for name, entry in draft.entries.items() if entry.values.get("static")]
    if static:
        log.warning(
            "These tables have no time column, and are marked `static`: %s. Check that they never change.",
            listed(static),
        )
    for table, entry in draft.entries.items():
        for column, reason in entry.left_out.items():
            log.info("Column '%s' of %s is left out: %s.", column, table, reason)
    if not any("time-column" in entry.values for entry in draft.entries.values()):
        log.warning("No table has a time, and a question needs one. Times in text must be written as 2026-01-31 08:30.")
    return {
        "path": out.url,
        "tables": {name: entry.values for name, entry in draft.entries.items()},
        "left_out": {name: entry.left_out for name, entry in draft.entries.items() if entry.left_out},
        "skipped": draft.skipped,
    }


def _seen_from(home: str, url: str) -> str:
    """Returns a table's path for a schema in the folder `home`. It is relative if the table lies in that."""
    if url.startswith(f"{home}/"):
        path = url.removeprefix(f"{home}/")
        return f"./{path}" if path.startswith("~") else path
    return redacted(url)
