"""The site's home networks, given by the user or inferred from its logs."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import collapse_addresses, ip_network
from typing import Literal

import polars as pl

from rnn_adv.addresses import Network, mask_address, match_networks, to_address
from rnn_adv.errors import InputError, format_names

PRIVATE_NETWORKS = (
    "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16", "127.0.0.0/8", "fc00::/7",
    "fe80::/10", "::1/128",
)  # fmt: skip
NON_UNICAST_NETWORKS = ("0.0.0.0/32", "224.0.0.0/3", "::/128", "ff00::/8")
# A public resolver or an Internet scanner has many peers too, but all of them in the site's few networks.
_MIN_REMOTE_NETWORKS = 10


@dataclass(frozen=True)
class HomeNetworks:
    """`networks` are in addition to private address space, unless `origin` is "given"."""

    networks: tuple[str, ...] = ()
    origin: Literal["given", "sensor", "traffic"] = "traffic"

    def __str__(self) -> str:
        if self.origin == "given":
            return f"{', '.join(self.networks)} (given)"
        origin = "marked as local by the sensor" if self.origin == "sensor" else "inferred from the traffic"
        return "private address space" + (
            f", and {format_names(self.networks, 20)} ({origin})" if self.networks else ""
        )

    def match_addresses(self, column: str) -> pl.Expr:
        """Return whether the address in `column` is at home. The frame also has the column `{column}_is_local`."""
        if self.origin == "given":
            return match_networks(pl.col(column), self.networks)
        return match_networks(pl.col(column), (*PRIVATE_NETWORKS, *self.networks)) | pl.col(f"{column}_is_local")


def parse_home_networks(networks: str | Iterable[str]) -> HomeNetworks:
    """Parse CIDR networks, given one by one or as a comma-separated text, which may be in Suricata's brackets."""
    text = networks if isinstance(networks, str) else ",".join(map(str, networks))
    try:
        parsed = [ip_network(word, strict=False) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"--home-net takes networks such as 10.0.0.0/8,2001:db8::/32: {error}") from None
    if not parsed:
        raise InputError("--home-net names no network")
    return HomeNetworks(_collapse_networks(parsed), "given")


def _collapse_networks(networks: list[Network]) -> tuple[str, ...]:
    by_version = ([network for network in networks if network.version == version] for version in (4, 6))
    return tuple(str(network) for group in by_version for network in collapse_addresses(group))  # type: ignore[type-var]


def infer_home_networks(connections: pl.DataFrame) -> HomeNetworks:
    """Infer the public home networks from `CONNECTION_ROWS`: by the sensor's marks if it sets any, else by fan-out."""
    ends = pl.concat(
        connections.select(host=host, other=other, is_local=f"{host}_is_local").unique()
        for host, other in (("source", "peer"), ("peer", "source"))
    )
    reserved = (*PRIVATE_NETWORKS, *NON_UNICAST_NETWORKS)
    ends = ends.filter(~match_networks(pl.col("host"), reserved)).with_columns(
        network=mask_address(pl.col("host"), 24, 64)
    )
    is_marked = bool(ends["is_local"].any())
    if is_marked:
        # A rented server shares its /24 with strangers, whom the sensor marks as remote.
        hosts = ends.with_columns(is_whole=pl.col("is_local").all().over("network")).filter("is_local")
    else:
        remote_networks = mask_address(pl.col("other"), 16, 32).n_unique().over("host")
        hosts = ends.filter(~match_networks(pl.col("other"), reserved)).filter(remote_networks >= _MIN_REMOTE_NETWORKS)
        hosts = hosts.with_columns(is_whole=True)
    networks = []
    for host, is_whole in hosts.select("host", "is_whole").unique().iter_rows():
        address = to_address(host)
        prefix = (24 if address.version == 4 else 64) if is_whole else address.max_prefixlen
        networks.append(ip_network((address, prefix), strict=False))
    return HomeNetworks(_collapse_networks(networks), "sensor" if is_marked else "traffic")
