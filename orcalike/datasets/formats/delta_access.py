"""Tells `deltalake`, which has clients of its own, how to reach what Arrow reaches by a URI."""

from urllib.parse import quote, unquote, urlencode

from orcalike.io import filesystems, locations

_AZURE_OPTIONS = ("tenant_id", "client_id", "client_secret")


def for_deltalake(location: str) -> tuple[str, dict[str, str]]:
    """Returns an address and storage options."""
    uri, (filesystem, path) = locations.Uri.of(location), filesystems.resolve(location)
    given, options = uri.options, {"allow_http": "true"}
    endpoint = given.get("endpoint_override", "")
    if endpoint and "://" not in endpoint:
        endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
    if filesystems.is_local(filesystem):
        return path, {}
    if filesystem.type_name == "s3":
        key, _, secret = map(unquote, uri.login.partition(":"))
        options |= {"aws_access_key_id": key, "aws_secret_access_key": secret}
        options |= {"aws_endpoint_url": endpoint, "aws_region": filesystem.region}
        address = f"s3://{quote(path)}"
    elif filesystem.type_name == "gcs":
        is_public = uri.host.startswith("anonymous@")
        options |= {"google_base_url": endpoint, "google_skip_signature": "true" * is_public}
        address = f"gs://{quote(path)}"
    elif filesystem.type_name == "abfs":
        options |= _azure_options(uri, path)
        address = f"abfs://{quote(path)}"
    else:
        address = locations.without_access(location)
    return address, {name: x for name, x in options.items() if x}


def _azure_options(uri: locations.Uri, path: str) -> dict[str, str]:
    name, _, host = uri.host.rpartition("@")
    given, container = uri.options, path.partition("/")[0]
    is_public_cloud = host.endswith(".core.windows.net")
    account = host.partition(".")[0] if is_public_cloud else name
    options = {f"azure_{x}": given.get(x, "") for x in _AZURE_OPTIONS}
    if not is_public_cloud and host != container:
        scheme = "http" if given.get("enable_tls") in ("false", "0") else "https"
        options["azure_storage_endpoint"] = f"{scheme}://{host}/{account}"
    if "sig" in given:
        options["azure_storage_sas_key"] = urlencode(
            {n: x for n, x in given.items() if "_" not in n}
        )
    return {**options, "azure_storage_account_name": account}
