"""Zeek logs, Suricata logs and packet captures as typed event frames."""
