"""S3 and the stores that speak its protocol, through fsspec and Arrow."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from dwtools.core.errors import ConfigError, EngineError, Error
from dwtools.places.server import Server, broken, denied

_BLOCK = 2**24  # bytes in each request of a download


class S3Server(Server):
    options = ("endpoint", "region", "session_token", "credentials", "ca_file")
    has_folders = False

    def _spelled(self, path: str) -> str:
        return f"{self.url.host}{path}".rstrip("/")

    def _connect(self) -> Any:
        from fsspec.implementations.arrow import ArrowFSWrapper
        from pyarrow import fs

        region = self.option("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        store = fs.S3FileSystem(
            **self._credentials(),
            region=region or "us-east-1",
            endpoint_override=self.option("endpoint") or os.environ.get("AWS_ENDPOINT_URL"),
            tls_ca_file_path=self.file_option("ca_file"),
            connect_timeout=self.timeout,
            request_timeout=self.timeout,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        return ArrowFSWrapper(store, skip_instance_cache=True)

    def _credentials(self) -> dict[str, Any]:
        """Return the login. AWS's own search ends at the machine's metadata service, so it must be asked for."""
        source = self.option("credentials")
        if source in ("aws", "none"):
            return {"anonymous": source == "none"}
        if source:
            raise ConfigError(f"The option credentials of {self.label} must be aws or none.")
        if self.url.username:
            secret = self.url.password or ""
            token = self.option("session_token")
            return {"access_key": self.url.username, "secret_key": secret, "session_token": token}
        if "AWS_ACCESS_KEY_ID" not in os.environ:
            raise ConfigError(
                f"There is no login for {self.label}. Name it in params/connections.yml, as in "
                f"s3://${{KEY_ID}}:${{SECRET_KEY}}@{self.url.host}. Or end its URL with ?credentials=aws for a profile "
                "or a role, or with ?credentials=none if it is public."
            )
        return {
            "access_key": os.environ["AWS_ACCESS_KEY_ID"],
            "secret_key": os.environ.get("AWS_SECRET_ACCESS_KEY", ""),
            "session_token": os.environ.get("AWS_SESSION_TOKEN"),
        }

    def _download(self, file_system: Any, path: str, copy: Path) -> None:
        with file_system.open(self._spelled(path), "rb") as remote, copy.open("wb") as local:
            shutil.copyfileobj(remote, local, _BLOCK)

    def _explain(self, error: Exception, subject: str) -> Error:
        """Arrow raises an `OSError` for everything, with the AWS error's name in its message."""
        message = str(error)
        if re.search("ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|HTTP status 40[01]", message):
            return denied(subject)
        if "NO_SUCH_BUCKET" in message:
            return ConfigError(f"There is no bucket {self.label}. Check its name, and its endpoint.")
        if "HTTP status 301" in message:
            return ConfigError(f"{self.label} is in another region. Put that after its URL, as in ?region=eu-west-1.")
        if "curlCode: 60" in message:
            return ConfigError(
                f"The certificate of {self.label} is not trusted. If your organisation signed it, put ?ca_file= and "
                "the path of its certificate after the URL."
            )
        if not isinstance(error, OSError):
            return EngineError(f"{subject} is a name that Arrow cannot use on S3. Rename it.")
        return broken(subject, error)
