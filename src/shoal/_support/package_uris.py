"""The URIs that name the code of a runtime environment: its `working_dir` and `py_modules`."""

# Ray's scheme for uploads. Serve refuses an environment with a scheme that Ray does not know.
UPLOAD_SCHEME = "gcs://"
LOCAL_SCHEME = "local://"  # A folder that every node has.
DOWNLOAD_SCHEMES = ("https://", "http://", "file://")  # An archive that each node fetches.

_UPLOAD_SCHEMES = (UPLOAD_SCHEME, "shoal://")  # The second is in state folders of format 1.


def is_upload(uri: str) -> bool:
    return uri.startswith(_UPLOAD_SCHEMES)


def package_name(uri: str) -> str:
    """A name that is fit for a file, or none for no URI. That of an upload is its digest."""
    if not uri or is_upload(uri):
        return uri.rpartition("/")[2]
    import hashlib  # Slow to import.

    return hashlib.sha256(uri.encode()).hexdigest()[:32]
