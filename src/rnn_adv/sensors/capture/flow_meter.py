"""Connections from decoded packets. nfstream's engine keeps each flow's counters, TCP flags and timeouts.

The engine is called in this process. nfstream's own streamer forks, discards `KeyboardInterrupt`, sets the CPU
affinity, and skips without a count the packets that its decoder does not know.
"""

from typing import Any

import numpy as np
import polars as pl
from numpy.lib.recfunctions import repack_fields

from rnn_adv.arrays import Array
from rnn_adv.datasets.flows import PORTS
from rnn_adv.errors import import_optional
from rnn_adv.sensors import protocols
from rnn_adv.sensors.addresses import format_packed_addresses
from rnn_adv.sensors.capture.packets import LATER_FRAGMENT
from rnn_adv.sensors.events import CONNECTION_SCHEMA, build_frame
from rnn_adv.sensors.protocols import ACK, FIN, RST, SYN, TCP, UDP

# The engine's times have no unit of their own. These are microseconds, and the idle timeouts are Zeek's.
TCP_IDLE_TIMEOUT, OTHER_IDLE_TIMEOUT, ACTIVE_TIMEOUT = 300_000_000, 60_000_000, 86_400_000_000
MAX_OPEN_FLOWS = 200_000  # past this, the half that has been idle longest is ended
_SCAN_INTERVAL = 30_000_000
_MAX_UNPACKED_BYTES = 1 << 22
_FIRST_EPHEMERAL_PORT = 32768
_IP_BYTES_MODE = 1  # the engine counts bytes from the IP header on, as Zeek does
_LATER_FRAGMENT_FLAG = 0x80  # the engine's CWR counter counts later fragments, which are not packets of their own
_COUNTERS = ("packets", "bytes", "syn_packets", "fin_packets", "rst_packets", "cwr_packets")
_KEY = np.dtype([("first", "S18"), ("second", "S18"), ("protocol", np.uint8)])


def _build_struct_dtype(ffi: Any, struct_name: str, formats: dict[str, Any]) -> np.dtype[np.void]:
    """Return a dtype for the fields `formats` of one of the engine's C structs. None stands for an unsigned integer."""
    fields = dict(ffi.typeof(struct_name).fields)
    return np.dtype(
        {
            "names": list(formats),
            "formats": [dtype or f"u{ffi.sizeof(fields[name].type)}" for name, dtype in formats.items()],
            "offsets": [fields[name].offset for name in formats],
            "itemsize": ffi.sizeof(struct_name),
        }
    )


def _build_flow_keys(packets: Array, dest_ports: Array, is_one_way: Array) -> list[bytes]:
    """Return a key for each packet that is the same for both directions of a flow, except where `is_one_way`."""
    source, destination = (
        np.hstack([packets[address], np.ascontiguousarray(ports)[:, None].view(np.uint8)]).view("S18")[:, 0]
        for address, ports in (("src_ip", packets["src_port"]), ("dest_ip", dest_ports))
    )
    keys, is_ordered = np.empty(len(packets), _KEY), (source <= destination) | is_one_way
    keys["first"], keys["second"] = np.where(is_ordered, source, destination), np.where(is_ordered, destination, source)
    keys["protocol"] = packets["protocol"]
    return keys.view(f"V{_KEY.itemsize}").tolist()


class FlowMeter:
    """Takes a capture's packets in order, and returns its connections as they end. Call `close` at the end."""

    def __init__(self) -> None:
        self._ffi, self._engine = import_optional("nfstream", "pcap").engine.create_engine()
        common = {"src_ip": (np.uint8, 16), "dst_ip": (np.uint8, 16), "src_port": None, "dst_port": None}
        common |= {"protocol": None}
        # `fin` is the first of the bit fields, which are in the order of TCP's flags.
        packet_fields = dict.fromkeys(("time", "ip_version", "ip_size")) | {"fin": np.uint8}
        self._packet_dtype = _build_struct_dtype(self._ffi, "struct nf_packet", common | packet_fields)
        flow_fields = [f"{direction}_{counter}" for direction in ("src2dst", "dst2src") for counter in _COUNTERS]
        flow_fields += ["bidirectional_first_seen_ms", "bidirectional_last_seen_ms"]
        self._flow_dtype = _build_struct_dtype(self._ffi, "struct nf_flow", common | dict.fromkeys(flow_fields))
        # By key: the engine's flow, and the TCP flags and sequence number of its first packet.
        self._open_flows: dict[bytes, tuple[Any, int, int]] = {}
        # Ended flows: copies of the engine's structs, until `_pack_ended_flows` keeps only the fields that are used.
        self._ended_structs, self._ended_flows, self._ended_first_flags = bytearray(), list[Array](), bytearray()
        self._scan_time = 0

    def add_packets(self, packets: Array) -> None:
        """Meter `packets`, which are decoded `PACKET` records."""
        if not len(packets):
            return
        counterparts = protocols.find_icmp_counterparts(packets["protocol"], packets["src_port"])
        dest_ports = np.where(counterparts >= 0, counterparts, packets["dest_port"]).astype(np.uint16)
        keys = _build_flow_keys(packets, dest_ports, protocols.is_icmp(packets["protocol"]) & (counterparts < 0))
        inputs = np.zeros(len(packets), self._packet_dtype)
        for name in ("time", "src_ip", "src_port", "protocol"):
            inputs[name] = packets[name]
        inputs["dst_ip"], inputs["dst_port"], inputs["ip_version"] = packets["dest_ip"], dest_ports, 6
        inputs["ip_size"] = np.minimum(packets["ip_bytes"], 0xFFFF)
        is_later_fragment = packets["fragment"] == LATER_FRAGMENT
        inputs["fin"] = packets["tcp_flags"] & (FIN | SYN | RST) | is_later_fragment * _LATER_FRAGMENT_FLAG
        timeouts = np.where(packets["protocol"] == TCP, TCP_IDLE_TIMEOUT, OTHER_IDLE_TIMEOUT)
        flags = np.where(is_later_fragment, 0, packets["tcp_flags"] & (SYN | ACK))
        self._meter_packets(inputs, keys, timeouts.tolist(), flags.tolist(), packets["sequence"].tolist())
        # The earliest time is the safest: a wrong clock on one packet or interface must not end the other flows.
        if abs((now := int(packets["time"].min())) - self._scan_time) >= _SCAN_INTERVAL:
            self._scan_time = now
            self._end_flows(
                [
                    key
                    for key, (flow, _, _) in self._open_flows.items()
                    if now - flow.bidirectional_last_seen_ms >= TCP_IDLE_TIMEOUT
                ]
            )

    def _meter_packets(
        self, inputs: Array, keys: list[bytes], timeouts: list[int], flags: list[int], sequences: list[int]
    ) -> None:
        buffer, open_flows, null = self._ffi.from_buffer("struct nf_packet[]", inputs), self._open_flows, self._ffi.NULL
        update_flow, create_flow = self._engine.meter_update_flow, self._engine.meter_initialize_flow
        for index, key in enumerate(keys):
            packet = buffer + index
            if entry := open_flows.get(key):
                flow = entry[0]
                # The engine would end a flow at a packet that is out of order, as they are across interfaces.
                if 0 < flow.bidirectional_last_seen_ms - packet.time < timeouts[index]:
                    packet.time = flow.bidirectional_last_seen_ms
                is_reused = flags[index] == SYN and _is_port_reused(*entry, packet, sequences[index])
                if not is_reused and not update_flow(
                    flow, packet, timeouts[index], ACTIVE_TIMEOUT, _IP_BYTES_MODE, True, 0, 0, null, False
                ):
                    continue
                self._end_flows([key])
            elif len(open_flows) >= MAX_OPEN_FLOWS:
                by_age = sorted(open_flows, key=lambda each: open_flows[each][0].bidirectional_last_seen_ms)
                self._end_flows(by_age[: (len(by_age) + 1) // 2])
            if not (flow := create_flow(packet, _IP_BYTES_MODE, True, 0, 0, null, False)):
                raise MemoryError
            open_flows[key] = flow, flags[index], sequences[index]

    def _end_flows(self, keys: list[bytes]) -> None:
        for key in keys:
            flow, first_flags, _ = self._open_flows.pop(key)
            self._ended_structs += self._ffi.buffer(flow)
            self._ended_first_flags.append(first_flags)
            self._engine.meter_free_flow(flow, 0, 0, 1)
            if len(self._ended_structs) > _MAX_UNPACKED_BYTES:
                self._pack_ended_flows()

    def _pack_ended_flows(self) -> None:
        structs, self._ended_structs = np.frombuffer(self._ended_structs, self._flow_dtype), bytearray()
        self._ended_flows.append(repack_fields(structs))

    def close(self) -> None:
        """End all open flows, and free their memory in the engine."""
        self._end_flows(list(self._open_flows))

    def take_connections(self) -> pl.DataFrame:
        """Return the connections that have ended since the last call, by start time, with a null `row`."""
        self._pack_ended_flows()
        flows, first_flags = np.concatenate(self._ended_flows), np.array(self._ended_first_flags)
        self._ended_flows, self._ended_first_flags = [], bytearray()
        return _build_connections(flows, first_flags).sort("time", maintain_order=True)


def _is_port_reused(flow: Any, first_flags: int, first_sequence: int, packet: Any, sequence: int) -> bool:
    """Return whether `packet`, a SYN, starts a new connection on the addresses and ports of `flow`."""
    if flow.bidirectional_fin_packets or flow.bidirectional_rst_packets or not first_flags & SYN:
        return True
    # Otherwise it is a retransmission, half of a simultaneous open, or was captured after its SYN-ACK.
    is_same_direction = packet.src_port == flow.src_port and list(packet.src_ip) == list(flow.src_ip)
    return is_same_direction and (first_flags, first_sequence) != (SYN, sequence)


def _is_server_first(flows: Array, first_flags: Array) -> Array:
    """Return which flows start with a packet from their server."""
    protocol, src_port, dest_port = flows["protocol"], flows["src_port"], flows["dst_port"]
    has_reply = flows["dst2src_packets"] > 0
    is_known_src, is_known_dest = (
        (port > 0) & (port < 1024) | np.isin(port, list(PORTS)) for port in (src_port, dest_port)
    )
    is_ephemeral_src, is_ephemeral_dest = src_port >= _FIRST_EPHEMERAL_PORT, dest_port >= _FIRST_EPHEMERAL_PORT
    # Without a reply, a packet from a known port to a low one is more likely a scan than an answer.
    by_port = is_known_src & ~is_known_dest & (has_reply | is_ephemeral_dest)
    by_range = has_reply & is_ephemeral_dest & ~is_ephemeral_src
    by_tcp = np.where(first_flags & SYN, first_flags & ACK != 0, by_port | by_range)
    by_icmp = has_reply & protocols.is_icmp_reply(protocol, src_port)
    return np.select([protocol == TCP, protocol == UDP], [by_tcp, by_port], by_icmp)


def _compute_tcp_states(client_flags: Array, server_flags: Array, has_client_packets: Array) -> Array:
    """Return Zeek's states, also for connections whose SYN was not captured."""
    client_flags = client_flags | np.where(has_client_packets, server_flags & SYN, 0)  # a SYN-ACK implies the SYN
    has_syn = (client_flags & SYN != 0) | (server_flags & SYN != 0)
    return np.select(
        [~has_syn & (client_flags & server_flags & FIN != 0), ~has_syn & (client_flags == FIN) & (server_flags == 0)],
        [protocols.CLOSED, protocols.UNANSWERED],
        protocols.compute_tcp_states(client_flags, server_flags),
    )


def _build_connections(flows: Array, first_flags: Array) -> pl.DataFrame:
    is_reversed, protocol = _is_server_first(flows, first_flags), flows["protocol"]

    def orient(forward: Array, backward: Array) -> tuple[Array, Array]:
        condition = is_reversed.reshape(-1, *[1] * (forward.ndim - 1))
        return np.where(condition, backward, forward), np.where(condition, forward, backward)

    packets, ip_bytes, syn, fin, rst, later_fragments = (
        np.array(orient(flows[f"src2dst_{counter}"], flows[f"dst2src_{counter}"]), np.int64) for counter in _COUNTERS
    )
    packets = np.maximum(packets - later_fragments, packets > 0)
    client_flags, server_flags = SYN * (syn > 0) | FIN * (fin > 0) | RST * (rst > 0)
    tcp_state = _compute_tcp_states(client_flags, server_flags, packets[0] > 0)
    src_ip, dest_ip = orient(flows["src_ip"], flows["dst_ip"])
    src_port, dest_port = orient(flows["src_port"], flows["dst_port"])
    start, end = flows["bidirectional_first_seen_ms"], flows["bidirectional_last_seen_ms"]
    return build_frame(
        CONNECTION_SCHEMA,
        time=start / 1e6,
        duration=(end - start) / 1e6,
        src_ip=format_packed_addresses(src_ip),
        src_port=src_port,
        dest_ip=format_packed_addresses(dest_ip),
        dest_port=np.where(protocols.find_icmp_counterparts(protocol, src_port) >= 0, 0, dest_port),
        protocol=np.ascontiguousarray(protocol),
        state=protocols.compute_states(protocol, tcp_state, *packets),
        orig_pkts=packets[0],
        resp_pkts=packets[1],
        orig_ip_bytes=ip_bytes[0],
        resp_ip_bytes=ip_bytes[1],
    )
