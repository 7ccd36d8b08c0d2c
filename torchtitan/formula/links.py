"""Predicts how long a collective takes on a device's links, and how many bytes a rank sends in it."""

import math
from dataclasses import dataclass

from torchtitan.formula.device import Device

# Assumed, not fitted.
_EFFICIENCY = 0.8  # of a link's bandwidth
HOP_SECONDS = 5e-6


@dataclass(frozen=True, slots=True)
class Transfer:
    """Sums collectives that run one after another."""

    seconds: float = 0.0
    sent: float = 0.0  # bytes, by one rank

    def __add__(self, other: "Transfer") -> "Transfer":
        return Transfer(self.seconds + other.seconds, self.sent + other.sent)

    def __rmul__(self, times: float) -> "Transfer":
        return Transfer(times * self.seconds, times * self.sent)


class Links:
    """Models the links of one job. A domain is the ranks that NVLink joins: a node, or on a GB200 a rack."""

    def __init__(self, device: Device, ranks: int) -> None:
        self._device, self._domain = device, device.domain(ranks)
        self._has_one_domain = ranks <= self._domain

    def leaves_domain(self, members: int, stride: int) -> bool:
        """Returns whether a group of ranks that lie `stride` apart uses the network."""
        return members > 1 and not self._has_one_domain and self._domain % (members * stride) != 0

    def rate(self, members: int, stride: int, rails: bool = True) -> float:
        """Returns bytes a second. With `rails`, a ring leaves a domain through the cards of all its members there."""
        rate = self._device.within_host_gb_per_second
        if self.leaves_domain(members, stride):
            cards = max(1, min(members, self._domain // stride)) if rails else 1
            rate = min(rate, cards * self._device.between_hosts_gb_per_second)
        return 1e9 * _EFFICIENCY * rate

    def ring(self, size: float, members: int, stride: int, calls: float) -> Transfer:
        """Models gathers or reduce-scatters of `size` bytes in all, among ranks that lie `stride` apart."""
        sent = size * (members - 1) / members
        return Transfer(sent / self.rate(members, stride) + calls * (members - 1) * HOP_SECONDS, sent)

    def all_to_all(self, size: float, members: int) -> Transfer:
        """Models an all-to-all among neighbours. Each sends what leaves its domain through its own network card."""
        device, near = self._device, members if self._has_one_domain else math.gcd(members, self._domain)
        slowest = max(
            (near - 1) / device.within_host_gb_per_second, (members - near) / device.between_hosts_gb_per_second
        )
        seconds = size / members * slowest / (1e9 * _EFFICIENCY) + (members - 1) * HOP_SECONDS
        return Transfer(seconds, size * (members - 1) / members)
