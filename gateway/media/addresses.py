"""Decides which IP addresses a client's URL may make the server connect to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # Python calls some of it global
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


def is_public(text: str) -> bool:
    """Return whether an IP address is public. IPv6 that wraps an IPv4 address is judged as that."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        return address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS
