"""The errors dwtools raises. Each names the object, what was found and the next step."""


class Error(Exception):
    """Base of every error that dwtools raises."""


class ConfigError(Error):
    """An argument, a plan or a connection is wrong."""


class DataError(Error):
    """The data cannot be read or kept as it is."""


class HaltError(DataError):
    """A load stopped before writing, because it would have removed rows without leave."""


class EngineError(Error):
    """A database could not be reached, or refused a statement."""
