"""Questions for other labelling tools as a CSV file, and their answers back."""

import csv

from pcs_dask.commands.output_files import open_text_output, validate_csv_output
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job
from pcs_dask.queries.collection import open_collection
from pcs_dask.review.answers import Answer, AnswerStore, AnswerTable, Pair, Value
from pcs_dask.review.questions import choose_queue
from pcs_dask.review.snapshot import Snapshot, find_tags
from pcs_dask.stages.labelled_rows import resolve_ids
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.storage.run_directory import RunDirectory
from pcs_dask.text import escape_cell, format_truncated_list

MAX_QUEUE_QUESTIONS = 100_000


def write_queue(location: Location, out: Location | None, job: Job, session: Session, count: int) -> Record:
    if not 1 <= count <= MAX_QUEUE_QUESTIONS:
        raise InputError(f"--count must be from 1 to {MAX_QUEUE_QUESTIONS:,}, not {count:,}.")
    answers = AnswerStore(RunDirectory(location))
    find_tags(answers.directory)
    validate_csv_output(out, open_collection(location, session), job.overwrite)
    questions = choose_queue(Snapshot.create(answers, session, count), answers.read(), count)
    if draws := [question.draw for question in questions if question.draw]:
        answers.update([], draws)
    with open_text_output(out) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "concept", "probability"])
        writer.writerows([escape_cell(q.id), escape_cell(q.concept), round(q.probability, 4)] for q in questions)
    if len(questions) < count:
        session.reporter.note(f"only {len(questions):,} questions are open")
    return {"questions": len(questions), "random_questions": len(draws), "out": out and out.url}


def import_answers(location: Location, file: Location, _job: Job, session: Session) -> Record:
    """Merge a table of id, concept and value into the run's answers. A line without a value is ignored."""
    answers = AnswerStore(RunDirectory(location))
    find_tags(answers.directory)
    if not file.get_entry():
        raise InputError(f"--answers {file} does not exist.")
    given = [answer for answer, _ in AnswerTable.read(file).lines if answer.value]
    snapshot = Snapshot.create(answers, session)
    current_ids = resolve_ids(snapshot.collection.vectors, list({answer.id for answer in given}), session)
    if unmatched := sorted({answer.id for answer in given} - current_ids.keys()):
        raise InputError(
            f"{len(unmatched):,} ids in {file} match no single row of {location}: "
            f"{format_truncated_list(unmatched, len(unmatched))}. Correct or remove those lines."
        )
    given = [Answer(current_ids[a.id], snapshot.concepts[snapshot.get_column(a.concept)], a.value) for a in given]
    values: dict[Pair, Value | None] = {}
    for answer in given:
        if values.setdefault(answer.pair, answer.value) != answer.value:
            raise InputError(f"{file} has both 1 and 0 for {answer.id!r} and {answer.concept!r}. Remove one line.")
    answers.update(snapshot.add_implied_answers(given, answers.read()))
    session.reporter.note(f"the next `pcs-dask run` trains on {answers.directory.answers}")
    return {"imported_answers": len(values), "answers": answers.directory.answers.url}
