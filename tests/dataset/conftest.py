from tests.engine_fixtures import database, engine, postgresql, spark  # noqa: F401
