"""Places that hold files: this machine, and SFTP, S3 and web servers."""

from dwtools.places.addresses import is_remote, path_at
from dwtools.places.paths import AnyPath, RemotePath, connected, fetched, mirror

__all__ = ["AnyPath", "RemotePath", "connected", "fetched", "is_remote", "mirror", "path_at"]
