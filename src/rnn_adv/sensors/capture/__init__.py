"""Packet captures as events: decode the headers, meter flows with nfstream, and extract DNS and TLS names."""
