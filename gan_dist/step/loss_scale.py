"""The factor that keeps float16's gradients in range."""

from dataclasses import dataclass


@dataclass
class LossScale:
    """Halves at each overflow, and doubles after a long run without one."""

    value: float = 2.0**15
    streak: int = 0

    GROWTH_INTERVAL = 2000
    LARGEST = 2.0**24

    def update(self, finite: bool) -> None:
        self.streak = self.streak + 1 if finite else 0
        if not finite:
            self.value = max(1.0, self.value / 2)
        elif self.streak >= self.GROWTH_INTERVAL:
            self.value, self.streak = min(self.LARGEST, self.value * 2), 0
