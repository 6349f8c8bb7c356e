"""What a model asks of the data."""

from dataclasses import dataclass

from gan_dist.data.images.coding import PLAIN, Coding


@dataclass(frozen=True)
class Domain:
    """One set of real images."""

    name: str
    """Empty for a model's only set."""
    height: int
    width: int
    channels: int
    margin: int = 0
    """The images arrive this many pixels higher and wider, for a model that crops them itself."""
    coding: Coding = PLAIN

    @property
    def has_alpha(self) -> bool:
        return self.channels == 4 and self.coding == PLAIN

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        return self.height + self.margin, self.width + self.margin, self.channels

    @property
    def levels_shape(self) -> tuple[int, int, int]:
        """That of an image as a step gets it, where a mask is still one channel."""
        return *self.stored_shape[:2], self.coding.kept_channels(self.channels)


@dataclass(frozen=True)
class DataSpec:
    domains: tuple[Domain, ...]
    classes: int = 0
    """The number of classes in the first domain's labels; 0 without labels."""
    paired: bool = False
    """Whether image i of one domain belongs to image i of the others."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels of what the model makes: those of the last domain."""
        return self.domains[-1].shape

    @property
    def pixels(self) -> int:
        """Those of one image of the largest domain."""
        return max(domain.shape[0] * domain.shape[1] for domain in self.domains)

    def sides(self, direction: str) -> tuple[Domain, Domain]:
        """The domain that a translation takes, and the one that it makes."""
        return (self.domains[0], self.domains[-1]) if direction == "a2b" else (self.domains[-1], self.domains[0])
