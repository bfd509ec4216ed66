from tests.engine_fixtures import engine, spark  # noqa: F401
