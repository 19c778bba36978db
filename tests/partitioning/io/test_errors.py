import pickle

from partitioning.io import DamagedError, Flag, InputError


def test_settings_are_respelt_and_the_users_own_words_are_not():
    error = InputError("There is no column '--id-column'. Give ", Flag("id_column"), " or ", Flag("parts"), ".")
    assert str(error) == "There is no column '--id-column'. Give --id-column or --parts."
    from_a_worker = pickle.loads(pickle.dumps(error))
    in_schema = from_a_worker.within("schema.yaml, nodes.user", {"id_column": "`id-column`"})
    assert type(in_schema) is InputError
    assert str(in_schema) == "schema.yaml, nodes.user: There is no column '--id-column'. Give `id-column` or --parts."


def test_advice_can_be_added_and_left_out():
    error = DamagedError("a.parquet is cut off.", advice="Restore it.").with_advice("Or start again.")
    assert str(error) == "a.parquet is cut off. Restore it. Or start again."
    assert error.problem == "a.parquet is cut off."


def test_no_part_keeps_a_secret():
    error = InputError("ftp://me:SECRET@lake/a is missing.", advice="See https://lake/b?sig=SECRET.")
    assert b"SECRET" not in pickle.dumps(error.within("ftp://me:SECRET@lake/schema.yaml"))
