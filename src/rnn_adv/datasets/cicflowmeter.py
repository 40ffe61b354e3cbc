"""CICFlowMeter's output: CICIDS2017, its corrected version (Engelen et al., 2021) and CSE-CIC-IDS2018.

The datasets are by Sharafaldin et al., 2018. The fields are those that all versions have. The tool writes -1 for
"absent", and overflows into other negatives.
"""

import math
from dataclasses import replace
from functools import partial

from rnn_adv.schema import Field, Schema

_Number = partial(Field, low=-math.inf, scale="log")
_Whole = partial(_Number, step=1.0)
_Size = partial(Field, step=1.0, scale="log")
_Real = partial(Field, scale="log")
_PerSecond = partial(Field, low=-1e15, high=1e15, scale="log", blank=0.0, infinite=True)

_FLAGS = ("fin", "syn", "rst", "psh", "ack", "urg", "ece")


def _declare_statistics(prefix: str, unit: str, whole: partial[Field], real: partial[Field]) -> list[Field]:
    kinds = {"max": whole, "min": whole, "mean": real, "std": _Real}
    return [kind(f"{prefix}_{name}", unit=unit) for name, kind in kinds.items()]


_FIELDS_2017 = (
    _Whole("flow_duration", unit="us"),
    _Size("total_fwd_packets", aliases=("total_fwd_packet",)),
    _Size("total_bwd_packets", aliases=("total_backward_packets",)),
    _Size("total_length_of_fwd_packets", unit="B", aliases=("total_length_of_fwd_packet", "fwd_packets_length_total")),
    _Size("total_length_of_bwd_packets", unit="B", aliases=("total_length_of_bwd_packet", "bwd_packets_length_total")),
    *(field for side in ("fwd", "bwd") for field in _declare_statistics(f"{side}_packet_length", "B", _Size, _Real)),
    *map(_PerSecond, ("flow_bytes_s", "flow_packets_s", "fwd_packets_s", "bwd_packets_s")),
    *(field for side in ("flow", "fwd", "bwd") for field in _declare_statistics(f"{side}_iat", "us", _Whole, _Number)),
    *(_Whole(f"{side}_iat_total", unit="us") for side in ("fwd", "bwd")),
    *(_Size(f"{side}_{flag}_flags") for flag in ("psh", "urg") for side in ("fwd", "bwd")),
    *(_Whole(f"{side}_header_length", unit="B") for side in ("fwd", "bwd")),
    _Size("packet_length_min", unit="B", aliases=("min_packet_length",)),
    _Size("packet_length_max", unit="B", aliases=("max_packet_length",)),
    *(_Real(f"packet_length_{name}") for name in ("mean", "std", "variance")),
    *(_Size(f"{flag}_flag_count") for flag in _FLAGS),
    _Size("cwr_flag_count", aliases=("cwe_flag_count",)),
    _Real("down_up_ratio"),
    _Real("average_packet_size", unit="B", aliases=("avg_packet_size",)),
    *(_Real(f"{side}_segment_size_avg", unit="B", aliases=(f"avg_{side}_segment_size",)) for side in ("fwd", "bwd")),
    *(
        _Size(f"{side}_{name}_avg", aliases=(f"{side}_avg_{original}",))
        for side in ("fwd", "bwd")
        for name, original in (
            ("bytes_bulk", "bytes_bulk"),
            ("packet_bulk", "packets_bulk"),
            ("bulk_rate", "bulk_rate"),
        )
    ),
    *(_Size(f"subflow_{side}_{name}") for side in ("fwd", "bwd") for name in ("packets", "bytes")),
    _Whole("fwd_init_win_bytes", unit="B", aliases=("init_win_bytes_forward", "init_fwd_win_bytes")),
    _Whole("bwd_init_win_bytes", unit="B", aliases=("init_win_bytes_backward", "init_bwd_win_bytes")),
    _Size("fwd_act_data_pkts", aliases=("act_data_pkt_fwd", "fwd_act_data_packets")),
    _Whole("fwd_seg_size_min", unit="B", aliases=("min_seg_size_forward",)),
    *(field for state in ("active", "idle") for field in _declare_statistics(state, "us", _Size, _Real)),
)

# The 2018 files abbreviate the column names. Longer patterns come first.
_ABBREVIATIONS_2018 = {
    "total_length_of": "totlen", "total": "tot", "average_packet_size": "pkt_size_avg", "packet_bulk": "pkts_b",
    "bytes_bulk": "byts_b", "bulk": "blk", "fwd_init": "init_fwd", "bwd_init": "init_bwd", "packets": "pkts",
    "packet": "pkt", "bytes": "byts", "length": "len", "variance": "var", "count": "cnt", "segment": "seg",
}  # fmt: skip


def _add_alias_2018(field: Field) -> Field:
    alias = field.name
    for word, abbreviation in _ABBREVIATIONS_2018.items():
        alias = alias.replace(word, abbreviation)
    return field if alias == field.name else replace(field, aliases=(*field.aliases, alias))


FIELDS = tuple(map(_add_alias_2018, _FIELDS_2017))

_FWD, _BWD = "total_length_of_fwd_packets", "total_length_of_bwd_packets"
_PACKETS = "(total_fwd_packets + total_bwd_packets)"
_PADDING, _DELAY = f"({_FWD} - old({_FWD}))", "(flow_duration - old(flow_duration))"


def _build_rate_formula(name: str, amount: str) -> str:
    return f"where(flow_duration > 0, {amount} * 1000000 / max(flow_duration, 1), old({name}))"


_DERIVED = {
    "flow_bytes_s": _build_rate_formula("flow_bytes_s", f"({_FWD} + {_BWD})"),
    "flow_packets_s": _build_rate_formula("flow_packets_s", _PACKETS),
    **{
        f"{side}_packets_s": _build_rate_formula(f"{side}_packets_s", f"total_{side}_packets")
        for side in ("fwd", "bwd")
    },
    "fwd_packet_length_mean": f"{_FWD} / max(total_fwd_packets, 1)",
    "fwd_segment_size_avg": "fwd_packet_length_mean",
    "packet_length_max": "max(fwd_packet_length_max, bwd_packet_length_max)",
    # The two versions average differently, so these are relative to their original values.
    **{
        name: f"old({name}) + {_PADDING} / max({_PACKETS}, 1)" for name in ("packet_length_mean", "average_packet_size")
    },
    "packet_length_variance": "packet_length_std * packet_length_std",
    "subflow_fwd_bytes": f"where(subflow_fwd_packets == total_fwd_packets, {_FWD}, floor({_FWD} / max({_PACKETS}, 1)))",
    "flow_iat_mean": f"flow_duration / max({_PACKETS} - 1, 1)",
    "fwd_iat_total": f"old(fwd_iat_total) + where(total_fwd_packets > 1, {_DELAY}, 0)",
    "fwd_iat_mean": "fwd_iat_total / max(total_fwd_packets - 1, 1)",
    "bwd_iat_mean": "bwd_iat_total / max(total_bwd_packets - 1, 1)",
}

_WEB_ATTACKS = ("Brute Force", "XSS", "SQL Injection")
_CLASSES = """BENIGN; Bot; DDoS; DoS GoldenEye; DoS Hulk; DoS Slowhttptest; DoS Slowloris; FTP-Patator; Heartbleed;
Infiltration; Infiltration - Portscan; PortScan; SSH-Patator"""

CICFLOWMETER = Schema(
    name="cicflowmeter",
    fields=FIELDS,
    classes=(*(name.strip() for name in _CLASSES.split(";")), *(f"Web Attack - {name}" for name in _WEB_ATTACKS)),
    labels={
        "normal": "BENIGN",
        "0": "BENIGN",
        "1": "Attack",
        "Botnet": "Bot",
        "Infilteration": "Infiltration",
        **{f"DoS attacks-{tool}": f"DoS {tool}" for tool in ("GoldenEye", "Hulk", "Slowhttptest", "Slowloris")},
        # The dash was byte 0x96, which some copies have turned into three letters.
        **{f"Web Attack \u00ef\u00bf\u00bd {name}": f"Web Attack - {name}" for name in _WEB_ATTACKS},
    },
    open_labels=True,
    left_out={
        "ids, addresses and times": "they name the test bed's machines and schedule",
        "ports (a test-bed shortcut)": "each attack was aimed at one port",
        "columns of the corrected version only": "one model reads both versions",
    },
    rules=(
        f"fwd_packet_length_max <= {_FWD}",
        f"{_FWD} <= total_fwd_packets * fwd_packet_length_max",
        f"fwd_packet_length_max - old(fwd_packet_length_max) <= {_PADDING}",
        "fwd_packet_length_std <= fwd_packet_length_max",
        "packet_length_std <= packet_length_max",
        *(f"{_PADDING} > 0 or {name} == old({name})" for name in ("fwd_packet_length_std", "packet_length_std")),
        f"{_PACKETS} > 1 or flow_duration == old(flow_duration)",
        *(
            f"{name} - old({name}) <= {_DELAY}"
            for name in ("flow_iat_max", "fwd_iat_max", "bwd_iat_max", "bwd_iat_total")
        ),
        *(f"{side}_iat_std <= {side}_iat_max" for side in ("flow", "fwd", "bwd")),
        *(f"{side}_iat_max <= {side}_iat_total" for side in ("fwd", "bwd")),
        "total_bwd_packets > 1 or bwd_iat_total == 0",
    ),
    derived=_DERIVED,
    realistic={
        "fields": {
            "flow_duration": {"direction": "raise", "max": 120e6},
            _FWD: "raise",
            "fwd_packet_length_max": {"direction": "raise", "max": 1460},
            **dict.fromkeys(("fwd_packet_length_std", "packet_length_std"), "free"),
            **{f"{side}_iat_{name}": "raise" for side in ("flow", "fwd", "bwd") for name in ("max", "std")},
            "bwd_iat_total": "raise",
        }
    },
)
