"""`pgwlm unblock`: let a blocked statement run again."""

from pgwlm.cli.proxy_options import Config, Fingerprint, Http


def command(fingerprint: Fingerprint, http: Http = None, config: Config = None) -> None:
    """Lift the block on a fingerprint.

    This needs the proxy's token: set PGWLM_HTTP_TOKEN.
    """
    from pgwlm.cli.blocking import send

    send("unblock", fingerprint, {}, http, config)
