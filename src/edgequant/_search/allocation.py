"""Spending bits where they remove the most error for their cost. Arithmetic alone: no model is run here."""

import math
from dataclasses import dataclass

import numpy as np

FLASH, CYCLES, SRAM = range(3)  # The first two add up over the layers, and the last is their peak.
_FLASH_SHARES = (0.02, 0.2, 0.5, 0.8, 0.98)  # Of a price that mixes flash with cycles.
_TRIFLE_DB = 0.5
ENOUGH_DB = 30.0  # About what 8 bits give a model that they serve well.
_ROUNDING = 1e-4  # A limit that a model just reaches is met.


@dataclass(frozen=True)
class Allocation:
    """For each layer, the index of its weights' width, and whether its activations have 16 bits."""

    levels: tuple[int, ...]
    wide: tuple[bool, ...]


@dataclass(frozen=True)
class Menu:
    """Each layer's predicted costs and error. A tensor's error goes once all the layers that it `needs` are wide."""

    costs: np.ndarray  # [resource, layer, wide, level]
    other_costs: np.ndarray  # [resource]
    weight_errors: np.ndarray  # [layer, level]
    tensor_errors: np.ndarray  # [tensor]
    needs: np.ndarray  # [tensor, layer]
    other_error: float

    def each(self, choice: Allocation) -> np.ndarray:
        """[resource, layer]"""
        return self.costs[:, np.arange(len(choice.wide)), np.array(choice.wide, int), np.array(choice.levels, int)]

    def totals(self, choice: Allocation) -> np.ndarray:
        each = self.each(choice)
        peak = each[SRAM].max(initial=self.other_costs[SRAM])
        return np.append(each[:SRAM].sum(1) + self.other_costs[:SRAM], peak)

    def sqnr_db(self, choice: Allocation) -> float:
        weights = self.weight_errors[np.arange(len(choice.levels)), np.array(choice.levels, int)].sum()
        narrow = (self.needs & ~np.array(choice.wide, bool)).any(1)
        return -10 * math.log10(weights + self.tensor_errors[narrow].sum() + self.other_error + 1e-12)

    def price(self, choice: Allocation) -> float:
        """Flash and cycles alike, each against those of the plain model."""
        return float(self.totals(choice) @ self.prices(0.5))

    def prices(self, flash_share: float) -> np.ndarray:
        return np.array([flash_share, 1 - flash_share, 0]) / np.maximum(self.totals(self.plain), 1e-9)

    @property
    def plain(self) -> Allocation:
        layers, levels = self.weight_errors.shape
        return Allocation((levels - 1,) * layers, (False,) * layers)

    @property
    def cheapest(self) -> Allocation:
        """With every bit that costs nothing."""
        narrow = self.costs[:, :, 0]
        levels = (narrow <= narrow[..., :1]).all(0).sum(1) - 1
        return Allocation(tuple(levels.tolist()), self.plain.wide)


def most_accurate(menu: Menu, limits: np.ndarray, enough_db: float = math.inf) -> Allocation:
    """With the fewest 16-bit layers that come within a trifle of the best, or that reach `enough_db`.

    Which resource runs out is not known beforehand, so several prices are tried.
    """
    narrow = max((ladder(menu, limits, share, widen=False)[-1] for share in _FLASH_SHARES), key=menu.sqnr_db)
    rungs = [rung for share in _FLASH_SHARES for rung in ladder(menu, limits, share)]
    wanted = min(max(map(menu.sqnr_db, rungs)) - _TRIFLE_DB, enough_db)
    if menu.sqnr_db(narrow) >= wanted:
        return narrow
    return min(
        (rung for rung in rungs if menu.sqnr_db(rung) >= wanted), key=lambda rung: (sum(rung.wide), -menu.sqnr_db(rung))
    )


def ladder(menu: Menu, limits: np.ndarray, flash_share: float = 0.5, *, widen: bool = True) -> list[Allocation]:
    """From the cheapest allocation up. Each rung makes the best buy that stays within the limits."""
    rungs, prices = [menu.cheapest], menu.prices(flash_share)
    layers = np.arange(len(menu.weight_errors))
    limits = limits + _ROUNDING
    while (room := (limits - menu.totals(now := rungs[-1]))[:SRAM]).min() >= 0 and len(layers):
        levels, wide, paid = np.array(now.levels), np.array(now.wide), menu.each(now)
        # The moves: any layer to any level, and then any tensor to 16 bits.
        raised, widened = menu.costs[:, layers, wide.astype(int)], menu.costs[:, layers, 1, levels]
        missing = menu.needs & ~wide
        extra = np.hstack([(raised - paid[..., None]).reshape(3, -1), (widened - paid) @ missing.T])
        peaks = np.append(raised[SRAM], (missing * widened[SRAM]).max(1, initial=0))
        gains = menu.weight_errors[layers, levels, None] - menu.weight_errors
        gains = np.append(gains, menu.tensor_errors * missing.any(1) * widen)
        fits = (extra[:SRAM] <= room[:, None]).all(0) & (peaks <= max(limits[SRAM], paid[SRAM].max()))
        worth = np.where(fits, gains / np.maximum(prices @ extra, 1e-12), 0)
        if worth[best := int(worth.argmax())] <= 0:
            break
        if best < menu.weight_errors.size:
            layer, level = divmod(best, menu.weight_errors.shape[1])
            levels[layer] = level
        else:
            wide |= missing[best - menu.weight_errors.size]
        rungs.append(Allocation(tuple(levels.tolist()), tuple(wide.tolist())))
    return rungs
