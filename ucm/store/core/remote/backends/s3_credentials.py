"""Finds the credentials for S3.

obstore reads AWS's variables and roles by itself, but the profiles in ~/.aws only through boto3.
"""

import os
from datetime import datetime, timedelta, timezone
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Credential

# Each list names the `AWS_` variables of one way to get credentials, or to do without them, that
# needs neither a profile nor EC2's metadata service.
CREDENTIALS = [
    ["ACCESS_KEY_ID"],
    ["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
    ["CONTAINER_CREDENTIALS_RELATIVE_URI"],
    ["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ["SKIP_SIGNATURE"],
]
# How long obstore may use a profile's credentials before it asks again, longest first. boto3 renews
# them whenever it is asked in their last 15 minutes, which is too slow to do for each request.
HOLD_SECONDS = (60, 10, 1)


class Profile:
    """Gives obstore the current credentials of an AWS profile.

    obstore's own provider dates any credentials 30 minutes ahead, however soon they expire. It also
    never sees the new keys that a login tool writes into the profile's files.
    """

    # obstore reads this. By default it would ask again five minutes before `expires_at`.
    refresh_threshold = timedelta(0)

    def __init__(self) -> None:
        self._file_versions = _file_versions()
        self._provider = _load_profile()
        self.config = self._provider.config  # obstore takes the profile's region from this.

    def __call__(self) -> "S3Credential":
        """Return the current credentials. obstore makes only one such call at a time."""
        file_versions = _file_versions()
        if file_versions != self._file_versions:
            self._provider = _load_profile()
            self._file_versions = file_versions
        credential = self._provider()
        hold = timedelta(seconds=self._hold_seconds())
        credential["expires_at"] = datetime.now(timezone.utc) + hold
        return credential

    def _hold_seconds(self) -> int:
        """Return how long obstore may keep the credentials: at most half their remaining life."""
        credentials = self._provider.credentials
        if not hasattr(credentials, "refresh_needed"):  # Keys in a file do not tell their expiry.
            return HOLD_SECONDS[-1]
        for seconds in HOLD_SECONDS:
            if not credentials.refresh_needed(refresh_in=2 * seconds):
                return seconds
        return 0


def find_provider() -> Profile | None:
    """Return the profile to use, or None if obstore is to find credentials by itself."""
    has_profile = "AWS_PROFILE" in os.environ or os.path.exists(_credentials_file())
    if has_profile and "AWS_ACCESS_KEY_ID" not in os.environ:
        return Profile()
    _respect_disabled_metadata()
    return None


def _respect_disabled_metadata() -> None:
    """Raise ValueError if obstore would ask EC2's metadata service although that is switched off.

    obstore ignores AWS_EC2_METADATA_DISABLED, and asks the service when it has nothing else.
    """
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        return
    if not any(all(f"AWS_{name}" in os.environ for name in names) for names in CREDENTIALS):
        raise ValueError(
            "S3 has no credentials, and AWS_EC2_METADATA_DISABLED rules out the host's"
        )


def _load_profile() -> "Boto3CredentialProvider":
    if not find_spec("boto3"):
        raise ValueError("an AWS profile needs: pip install boto3")
    from obstore.auth.boto3 import Boto3CredentialProvider

    return Boto3CredentialProvider()


def _credentials_file() -> str:
    return os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")


def _config_file() -> str:
    return os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")


def _file_versions() -> list[tuple[int, int, int]]:
    """Return a value that changes when one of the profiles' files is written or replaced."""
    versions = []
    for path in (_credentials_file(), _config_file()):
        try:
            status = os.stat(path)
        except OSError:  # boto3 also passes over a file that it cannot find.
            continue
        versions.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return versions
