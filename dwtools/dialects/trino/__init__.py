"""Trino, with Iceberg tables as the warehouse and any catalog as a source."""

from importlib.util import find_spec

from dwtools.core.errors import ConfigError

if find_spec("trino") is None:
    raise ConfigError('Trino needs a driver that is not installed. Next: pip install "dwtools[trino]"')
