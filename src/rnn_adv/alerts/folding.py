"""Fold findings into incidents: one for each thing that happened."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rnn_adv.alerts.findings import MAX_BACKGROUND_TARGETS, TIMELINE_BINS, Finding, build_evidence, compute_magnitude
from rnn_adv.alerts.summaries import format_service
from rnn_adv.behavior.window import INBOUND
from rnn_adv.errors import format_names

MAX_BACKGROUND_PRIORITY = 10.0
_SAME_EVENT_GAP = 3600  # seconds
# Peers that make one campaign. A few beacons or uploads may resemble each other by chance.
_MIN_CAMPAIGN_PEERS = {"host_sweep": 1, "port_scan": 3, "brute_force": 3, "beacon": 5, "exfiltration": 5}
_PATTERN_FACTORS = (1.1, 1.5, 1.5)  # within which the values of two patterns are alike
_MAX_DISCOVERY_PORTS = 10  # a scan of no more ports on each of many hosts looks for hosts
_BACKGROUND_FACTOR = 3  # an inbound attack up to this many times the baseline's largest is background
_MAX_INBOUND_INCIDENTS = 3
_DNS_PORT = 53


@dataclass
class Incident:
    """`findings` are what it consists of, in descending priority. `folded` describe the same events another way."""

    key: tuple[Any, ...]
    findings: list[Finding]
    folded: list[Finding] = field(default_factory=list)
    is_background: bool = False

    @property
    def id(self) -> str:
        return hashlib.sha256(repr(self.key).encode()).hexdigest()[:16]

    @property
    def top(self) -> Finding:
        return self.findings[0]

    @property
    def priority(self) -> float:
        if self.is_background:
            return MAX_BACKGROUND_PRIORITY * compute_magnitude(sum(map(count_events, self.findings)), 100)
        return max(finding.priority for finding in (*self.findings, *self.folded))

    def list_values(self, name: str) -> list[Any]:
        return list(dict.fromkeys(getattr(finding, name) for finding in self.findings))

    def get_only_value(self, name: str) -> Any:
        values = self.list_values(name)
        return values[0] if len(values) == 1 else None

    @cached_property
    def extent(self) -> tuple[float, float]:
        return min(self.list_values("first_seen")), max(self.list_values("last_seen"))

    def overlaps_finding(self, finding: Finding) -> bool:
        first, last = self.extent
        return finding.first_seen <= last + _SAME_EVENT_GAP and first <= finding.last_seen + _SAME_EVENT_GAP


def count_events(finding: Finding) -> int:
    return int(sum(count for *_, count in finding.activity))


def _group_by[Key: Hashable](
    findings: Iterable[Finding], get_key: Callable[[Finding], Key]
) -> dict[Key, list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[get_key(finding)].append(finding)
    return groups


def _sort_findings(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-finding.priority, repr(finding.key)))


def merge_windows(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the findings of one entity in several windows into the highest one, with the activity of them all."""
    merged = []
    for top, *others in _group_by(_sort_findings(findings), lambda finding: finding.key).values():
        if others:
            top = replace(top, activity=list(top.activity))
        for other in others:
            days = {day for day, *_ in top.activity}
            top.activity += [entry for entry in other.activity if entry[0] not in days]
            top.first_seen, top.last_seen = min(top.first_seen, other.first_seen), max(top.last_seen, other.last_seen)
        merged.append(top)
    return merged


def _get_campaign_key(finding: Finding) -> tuple[Any, ...]:
    """Return what the findings of one campaign share."""
    shared = {
        "brute_force": finding.port,
        "host_sweep": finding.direction,
        "port_scan": finding.size > _MAX_DISCOVERY_PORTS,
    }
    return finding.behavior, shared.get(finding.behavior)


def _split_by_pattern(findings: list[Finding]) -> list[list[Finding]]:
    """Split `findings` into those whose periods and sizes resemble the first of their part."""
    parts: list[list[Finding]] = []
    for finding in findings:
        for part in parts:
            ratios = ((a + 1) / (b + 1) for a, b in zip(finding.pattern, part[0].pattern, strict=True))
            if all(max(ratio, 1 / ratio) <= limit for ratio, limit in zip(ratios, _PATTERN_FACTORS, strict=False)):
                part.append(finding)
                break
        else:
            parts.append([finding])
    return parts


def _split_by_time(findings: list[Finding]) -> list[list[Finding]]:
    """Split `findings` wherever none is active for `_SAME_EVENT_GAP`. Each part is in order of `first_seen`."""
    parts: list[list[Finding]] = []
    end = -math.inf
    for finding in sorted(findings, key=lambda finding: finding.first_seen):
        if finding.first_seen > end + _SAME_EVENT_GAP:
            parts.append([])
        parts[-1].append(finding)
        end = max(end, finding.last_seen)
    return parts


def _get_incident_key(finding: Finding) -> tuple[Any, ...]:
    if finding.behavior in ("dns_tunnel", "flow_anomaly", "indicator_match"):
        return finding.key
    return finding.behavior, finding.source, finding.peer


def _is_part_of(finding: Finding, incident: Incident) -> bool:
    """Return whether `finding` describes connections that `incident`, of the same source, already reports."""
    behavior = incident.top.behavior
    if behavior == finding.behavior or not incident.overlaps_finding(finding):
        return False
    if behavior == "dns_tunnel":
        return finding.port == _DNS_PORT and finding.behavior in ("beacon", "exfiltration", "long_connection")
    is_campaign = len(incident.findings) >= _MIN_CAMPAIGN_PEERS[behavior]
    if finding.behavior == "host_sweep" and behavior == "port_scan":
        return is_campaign and incident.top.size > _MAX_DISCOVERY_PORTS
    if finding.behavior == "host_sweep":
        return is_campaign and finding.port == incident.top.port
    if finding.behavior == "port_scan":
        return behavior == "host_sweep" and finding.size <= _MAX_DISCOVERY_PORTS
    is_retry = finding.behavior in ("beacon", "brute_force") and finding.failed_share > 0.9
    if behavior == "host_sweep":
        return is_retry and (finding.direction, finding.port) in {
            (each.direction, each.port) for each in incident.findings
        }
    return behavior == "port_scan" and is_retry and finding.peer in incident.list_values("peer")


def _fold_source(findings: list[Finding]) -> list[Incident]:
    """Fold the findings of one source, which are in descending priority."""
    incidents = []
    singles: list[Finding] = []
    for key, candidates in _group_by(findings, _get_campaign_key).items():
        for members in (part for alike in _split_by_pattern(candidates) for part in _split_by_time(alike)):
            if len({finding.peer for finding in members}) >= _MIN_CAMPAIGN_PEERS.get(key[0], math.inf):
                first = members[0]
                incidents.append(
                    Incident((*key, first.source, first.peer, int(first.first_seen)), _sort_findings(members))
                )
            else:
                singles += members
    incidents += [Incident(key, group) for key, group in _group_by(_sort_findings(singles), _get_incident_key).items()]
    order = ("dns_tunnel", "host_sweep", "port_scan", "brute_force")
    absorbing = [incident for behavior in order for incident in incidents if incident.top.behavior == behavior]
    for incident in absorbing:
        for other in incidents if incident.findings else ():
            parts = [finding for finding in other.findings if _is_part_of(finding, incident)]
            if parts and len(parts) == len(other.findings):
                incident.folded += parts + other.folded
                other.findings = []
    return [incident for incident in incidents if incident.findings]


def _fold_resolvers(incidents: list[Incident]) -> list[Incident]:
    """A resolver that forwards a client's tunnel shows the same tunnel."""
    tunnels = [incident for incident in incidents if incident.top.behavior == "dns_tunnel"]
    by_resolver = {(incident.top.peer, incident.top.domain): incident for incident in reversed(tunnels)}
    forwarded = set()
    for incident in tunnels:
        client = by_resolver.get((incident.top.source, incident.top.domain))
        if client is not None and client is not incident and client.key not in forwarded:
            client.folded += incident.findings + incident.folded
            forwarded.add(incident.key)
    return [incident for incident in incidents if incident.key not in forwarded]


def _split_background(
    incidents: list[Incident], background: Mapping[str, float]
) -> tuple[list[Incident], list[Incident]]:
    """Return the incidents to report singly, and the inbound ones that do not stand out from the site's others."""
    inbound = [incident for incident in incidents if incident.top.direction == INBOUND]
    kept = [incident for incident in incidents if incident.top.direction != INBOUND]
    ordinary: list[Incident] = []
    sizes = _group_by((incident.top for incident in inbound), lambda finding: finding.behavior)
    limits = {}
    for behavior, findings in sizes.items():
        others = sorted((finding.size for finding in findings), reverse=True)[_MAX_INBOUND_INCIDENTS:]
        limits[behavior] = _BACKGROUND_FACTOR * max(background.get(behavior, math.inf), *others[:1], 0)
    for incident in inbound:
        top = incident.top
        is_answered = top.failed_share < 0.5
        if top.behavior == "indicator_match":
            is_outstanding = top.failed_share < 1
        else:  # a closed port takes no login
            is_outstanding = top.size > limits[top.behavior] and (is_answered or top.behavior != "brute_force")
        (kept if is_outstanding else ordinary).append(incident)
    return kept, ordinary


def _summarize_background(incidents: list[Incident]) -> list[Incident]:
    """Return one incident for each behavior and target; all but the most probed targets share one."""
    findings = _sort_findings(finding for incident in incidents for finding in incident.findings)
    findings.sort(key=lambda finding: -finding.size)
    counts: Counter[str] = Counter()
    for finding in findings:
        counts.update({finding.peer: finding.pooled_sources or 1} if finding.peer else {})
    targets = sorted(counts, key=lambda peer: (-counts[peer], peer))[:MAX_BACKGROUND_TARGETS]
    groups = _group_by(findings, lambda finding: (finding.behavior, finding.peer if finding.peer in targets else None))
    return [Incident(("background", *key), group, is_background=True) for key, group in groups.items()]


def fold_findings(findings: Iterable[Finding], background: Mapping[str, float]) -> list[Incident]:
    """Return incidents in descending priority. `background` is the baseline's largest inbound size by behavior."""
    findings = _sort_findings(findings)
    pools = [Incident(finding.key, [finding]) for finding in findings if finding.pooled_sources]
    singles = (finding for finding in findings if not finding.pooled_sources)
    by_source = _group_by(singles, lambda finding: (finding.source, finding.direction == INBOUND))
    incidents = _fold_resolvers([incident for group in by_source.values() for incident in _fold_source(group)])
    kept, ordinary = _split_background(incidents, background)
    return sorted(
        kept + _summarize_background(ordinary + pools), key=lambda incident: (-incident.priority, incident.id)
    )


def build_timeline(findings: list[Finding]) -> list[tuple[float, float, int]]:
    """Return the start, end and count of at most `TIMELINE_BINS` equal bins, without the empty ones."""
    entries = [entry for finding in findings for entry in finding.activity]
    span = max(entry[1] for entry in entries) - min(entry[1] for entry in entries)
    width = max(2.0 ** math.ceil(math.log2(max(span / (TIMELINE_BINS - 1), 1))), *(entry[2] for entry in entries))
    counts: Counter[float] = Counter()
    for _, start, _, count in entries:
        counts[start // width * width] += int(count)
    return [(start, start + width, counts[start]) for start in sorted(counts)]


def describe_incident(incident: Incident) -> tuple[str, list[dict[str, Any]]]:
    """Return the summary and the evidence: the top finding's, and what the others add to it."""
    top, peers, sources = incident.top, incident.list_values("peer"), incident.list_values("source")
    summary, evidence = top.summary, list(top.evidence)
    if incident.is_background:
        leaders = ", ".join(sources[:5])
        source_count = len(sources) + sum(max(finding.pooled_sources - 1, 0) for finding in incident.findings)
        summary = f"Background from about {source_count:,} source(s), led by {leaders}. The first: {summary}"
        evidence.insert(0, build_evidence("sources", source_count))
    elif len(peers) > 1:
        summary = f"{len(peers):,} peers ({format_names(map(str, peers), 5)}). The first: {summary}"
        evidence.insert(0, build_evidence("peers", len(peers)))
    elif others := {format_service(each.protocol, each.port): None for each in incident.findings[1:]}:
        summary += f" Also on {format_names(others, 5)}."
    if incident.folded:
        counts = Counter(finding.behavior for finding in incident.folded)
        summary += f" Includes {', '.join(f'{count:,} {name}' for name, count in sorted(counts.items()))} finding(s)."
    return summary, evidence
