"""The generations of cards that NVIDIA's driver has dropped, and the last driver for each."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpupipe.tools.doctor.doctor_facts import Card


@dataclass(frozen=True)
class Generation:
    name: str
    last_driver: int
    capabilities: tuple[int, int]  # the first and the last, with 37 for 3.7
    # Ranges of PCI device numbers, which are all that is known of a card that the driver ignores.
    devices: tuple[tuple[int, int], ...]


_FERMI_DEVICES = (0x06C0, 0x06DF), (0x0DC0, 0x0F06), (0x1040, 0x109B), (0x1140, 0x1140)
FERMI = Generation("Fermi", 390, (20, 21), (*_FERMI_DEVICES, (0x1200, 0x1251)))
KEPLER = Generation("Kepler", 470, (30, 37), ((0x0FC0, 0x103F), (0x1180, 0x11FF), (0x1280, 0x12BF)))
BEFORE_TURING = Generation("Maxwell, Pascal and Volta", 580, (50, 72), ((0x1340, 0x1DFF),))


def old_generation(card: Card) -> Generation | None:
    """None for a card that the newest driver runs, or of which too little is known."""
    device = re.search(r"\bdevice (0x[0-9a-f]{4})$", card.name)
    for generation in (FERMI, KEPLER, BEFORE_TURING):
        if card.capability is not None:
            number, ranges = 10 * card.capability[0] + card.capability[1], [generation.capabilities]
        elif device is not None:
            number, ranges = int(device[1], 16), list(generation.devices)
        else:
            break
        if any(first <= number <= last for first, last in ranges):
            return generation
    return None


def deciding_generation(cards: tuple[Card, ...]) -> Generation | None:
    """The old generation, if any, that limits the driver for a machine with these cards."""

    def last_driver(generation: Generation | None) -> float:
        return generation.last_driver if generation else float("inf")

    if known := [old_generation(card) for card in cards if card.capability]:
        return min(known, key=last_driver)
    # Of cards seen only on the bus, an older one is likely there for the screen.
    return max(map(old_generation, cards), key=last_driver, default=None)
