"""Draws a synthetic street scene and its mask."""

from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image, ImageDraw

HEIGHT = 96
WIDTH = 192

# Cityscapes label ids. The first two are void: they are neither trained on nor scored.
_EGO_VEHICLE = 1
_STATIC = 4
_ROAD = 7
_SIDEWALK = 8
_BUILDING = 11
_FENCE = 13
_SIGN = 20
_VEGETATION = 21
_TERRAIN = 22
_SKY = 23
_PERSON = 24
_CAR = 26

_SKIES = (120, 170, 235), (170, 200, 235), (205, 210, 220), (235, 195, 165)
_WALLS = (165, 95, 75), (200, 180, 145), (140, 140, 150), (215, 205, 195), (110, 90, 85)
_PAINTS = (190, 35, 35), (35, 65, 165), (230, 230, 235), (30, 30, 38), (160, 165, 175), (215, 170, 40)
_CLOTHES = (205, 60, 130), (235, 125, 35), (55, 160, 190), (125, 65, 175), (225, 215, 90)
_SKINS = (235, 190, 160), (190, 140, 100), (120, 80, 55)
_SIGNS = (225, 30, 35), (25, 85, 215), (245, 205, 25)

_SHAPES: dict[str, Callable[..., None]] = {
    "rectangle": ImageDraw.ImageDraw.rectangle,
    "ellipse": ImageDraw.ImageDraw.ellipse,
    "polygon": ImageDraw.ImageDraw.polygon,
}

_Rgb = tuple[int, int, int]


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A (HEIGHT, WIDTH, 3) uint8 image and its (HEIGHT, WIDTH) uint8 Cityscapes label ids."""
    street = _Street(rng)
    street.sky()
    street.skyline()
    street.ground()
    kinds = (street.car, 1, 3), (street.person, 1, 3), (street.tree, 1, 3), (street.sign, 0, 2), (street.clutter, 0, 2)
    things = []
    for draw, fewest, most in kinds:
        things += [draw] * int(rng.integers(fewest, most + 1))
    order = rng.permutation(len(things))
    # From far to near, so that near things hide far ones.
    nearnesses = np.sort(rng.uniform(0.15, 0.8, len(things)))
    for which, nearness in zip(order, nearnesses, strict=True):
        things[which](nearness)
    street.bonnet()
    return street.photograph(), np.array(street.mask)


class _Street:
    """Paints an image and its mask together. `nearness` runs from 0 at the horizon to 1 at the bottom."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.between = rng.uniform
        self.image = Image.new("RGB", (WIDTH, HEIGHT))
        self.mask = Image.new("L", (WIDTH, HEIGHT), _SKY)
        self.brush = ImageDraw.Draw(self.image)
        self.labeller = ImageDraw.Draw(self.mask)
        self.horizon = HEIGHT * self.between(0.4, 0.56)
        self.vanishing_x = WIDTH * self.between(0.3, 0.7)
        self.centre_x = WIDTH * self.between(0.35, 0.65)
        self.half_road = WIDTH * self.between(0.25, 0.42)

    def tint(self, *choices: _Rgb, spread: float = 12) -> _Rgb:
        colour = self.rng.choice(choices) + self.between(-spread, spread) + self.rng.normal(0, spread / 3, 3)
        red, green, blue = colour.clip(0, 255).astype(int).tolist()
        return red, green, blue

    def paint(self, shape: str, points: list[float], colour: _Rgb, label: int | None = None) -> None:
        """Draws a "rectangle", "ellipse" or "polygon". With no label it is a detail of what lies beneath."""
        _SHAPES[shape](self.brush, points, fill=colour)
        if label is not None:
            _SHAPES[shape](self.labeller, points, fill=label)

    def place(self, across: float, nearness: float) -> tuple[float, float]:
        """The pixel (x, y) of a point on the ground. `across` is -1 and 1 at the kerbs."""
        middle = self.vanishing_x + (self.centre_x - self.vanishing_x) * nearness
        x = middle + across * self.half_road * (0.15 + 0.85 * nearness)
        return x, self.horizon + (HEIGHT - self.horizon) * nearness

    def roadside(self, least: float, most: float, nearness: float) -> tuple[float, float]:
        return self.place(self.rng.choice([-1, 1]) * self.between(least, most), nearness)

    def strip(self, left: float, right: float, far: float = 0, near: float = 1) -> list[float]:
        corners = (left, far), (right, far), (right, near), (left, near)
        return [coordinate for corner in corners for coordinate in self.place(*corner)]

    def sky(self) -> None:
        self.paint("rectangle", [0, 0, WIDTH, HEIGHT], self.tint(*_SKIES))
        for _ in range(self.rng.integers(0, 5)):
            x = self.between(0, WIDTH)
            y = self.between(0, 25)
            size = self.between(8, 24)
            self.paint("ellipse", [x - size, y, x + size, y + size / 2], self.tint((232, 234, 240)))

    def skyline(self) -> None:
        left = self.between(-20, 0)
        while left < WIDTH:
            right = left + self.between(22, 50)
            top = self.horizon - self.between(14, 46)
            if self.rng.random() < 0.75:
                self.paint("rectangle", [left, top, right, self.horizon], self.tint(*_WALLS), _BUILDING)
                glass = self.tint((55, 70, 95), (65, 65, 70), (225, 210, 150))
                step = self.between(6, 10)
                for x in np.arange(left + 3, right - 4, step).tolist():
                    for y in np.arange(top + 3, self.horizon - 5, step).tolist():
                        self.paint("rectangle", [x, y, x + step / 3, y + step / 3], glass)
            left = right

    def ground(self) -> None:
        grass = self.tint((135, 165, 75), (165, 160, 90))
        self.paint("rectangle", [0, self.horizon, WIDTH, HEIGHT], grass, _TERRAIN)
        kerbs = -self.between(1.5, 2.1), self.between(1.5, 2.1)
        self.paint("polygon", self.strip(*kerbs), self.tint((175, 165, 160), (180, 155, 140)), _SIDEWALK)
        self.paint("polygon", self.strip(-1, 1), self.tint((85, 85, 92), spread=20), _ROAD)
        for far in np.arange(self.between(0, 0.2), 1, 0.28).tolist():
            self.paint("polygon", self.strip(-0.02, 0.02, far, far + 0.13), self.tint((220, 220, 205)))
        for edge, kerb in zip((0, WIDTH), kerbs, strict=True):
            if self.rng.random() < 0.5:
                x, y = self.place(kerb, self.between(0.05, 0.15))
                self.fence(min(edge, x), max(edge, x), y)

    def fence(self, left: float, right: float, foot: float) -> None:
        top = foot - self.between(10, 15)
        self.paint("rectangle", [left, top, right, foot], self.tint((150, 110, 60), (185, 150, 95)), _FENCE)
        gap = self.tint((75, 50, 30))
        for x in np.arange(left + 1, right - 1, self.rng.integers(3, 5)).tolist():
            self.paint("rectangle", [x, top, x, foot], gap)

    def tree(self, nearness: float) -> None:
        x, y = self.roadside(1.9, 3.2, nearness * 0.6)
        size = 9 + 12 * nearness
        self.paint("rectangle", [x - 2, y - size * 1.5, x + 2, y], self.tint((75, 55, 40)), _VEGETATION)
        for dx, dy in self.between(-0.45, 0.45, (5, 2)) * size:
            centre_x = x + dx
            centre_y = y - size * 1.6 + dy
            radius = size * self.between(0.5, 0.75)
            box = [centre_x - radius, centre_y - radius, centre_x + radius, centre_y + radius]
            self.paint("ellipse", box, self.tint((45, 105, 45), (60, 115, 40)), _VEGETATION)

    def car(self, nearness: float) -> None:
        x, y = self.place(self.between(-0.75, 0.75), nearness)
        unit = (2 + 3.2 * nearness) * self.between(0.9, 1.15)
        paint = self.tint(*_PAINTS)

        def at(*points: float) -> list[float]:
            return [(y - p * unit) if i % 2 else (x + p * unit) for i, p in enumerate(points)]

        for side in -1, 1:
            self.paint("rectangle", at(side * 3 - 0.7, 1, side * 3 + 0.7, 0), (18, 18, 20), _CAR)
        self.paint("polygon", at(-4, 0.7, -4, 3.2, -2.7, 5.6, 2.7, 5.6, 4, 3.2, 4, 0.7), paint, _CAR)
        self.paint("polygon", at(-3, 3.4, -2.3, 5, 2.3, 5, 3, 3.4), self.tint((70, 100, 125)))
        for side in -1, 1:
            self.paint("rectangle", at(side * 3 - 0.6, 2.6, side * 3 + 0.6, 2), self.tint((250, 80, 50)))

    def person(self, nearness: float) -> None:
        x, y = self.roadside(0.9, 1.7, nearness)
        tall = (18 + 26 * nearness) * self.between(0.9, 1.1)
        half = tall * 0.17
        legs = [x - half * 0.8, y - tall * 0.45, x + half * 0.8, y]
        self.paint("rectangle", legs, self.tint((40, 50, 100), (60, 45, 60)), _PERSON)
        body = [x - half, y - tall * 0.78, x + half, y - tall * 0.4]
        self.paint("rectangle", body, self.tint(*_CLOTHES), _PERSON)
        head = [x - half * 0.75, y - tall, x + half * 0.75, y - tall * 0.76]
        self.paint("ellipse", head, self.tint(*_SKINS), _PERSON)

    def sign(self, nearness: float) -> None:
        x, foot = self.roadside(1.1, 1.5, nearness)
        radius = 5.5 + 6 * nearness
        y = foot - 22 - 32 * nearness
        shape = str(self.rng.choice(["ellipse", "rectangle"]))
        # The post is too thin to learn at this size, so it is left unlabelled.
        self.paint("rectangle", [x, y, x + 1, foot], self.tint((120, 122, 128)), _STATIC)
        self.paint(shape, [x - radius, y - radius, x + radius, y + radius], self.tint(*_SIGNS), _SIGN)
        self.paint("rectangle", [x - radius / 2, y - 1, x + radius / 2, y + 1], (245, 245, 245))

    def clutter(self, nearness: float) -> None:
        x, y = self.roadside(1.2, 2.4, nearness)
        size = 3 + 7 * nearness
        colour = self.tint((70, 90, 85), (130, 110, 95), spread=30)
        self.paint("rectangle", [x - size / 2, y - size * 1.3, x + size / 2, y], colour, _STATIC)

    def bonnet(self) -> None:
        box = [WIDTH * 0.1, HEIGHT - self.between(4, 9), WIDTH * 0.9, HEIGHT + 14]
        self.paint("ellipse", box, self.tint((35, 38, 48)), _EGO_VEHICLE)

    def photograph(self) -> np.ndarray:
        """The painting as a camera sees it: with texture, patches of shade, a colour cast, blur and noise."""
        pixels = np.asarray(self.image, np.float32)
        mask = np.asarray(self.mask)
        roughness = np.select([mask == _VEGETATION, mask == _TERRAIN, mask == _SKY], [0.25, 0.12, 0], 0.04)
        light = (1 + roughness * self.noise(2)) * (1 + 0.08 * self.noise(32)) * self.between(0.7, 1.15)
        pixels = pixels * light[..., None] * self.between(0.93, 1.07, 3)
        pixels = cv2.GaussianBlur(pixels, (3, 3), self.between(0.3, 0.7))
        pixels += self.rng.normal(0, self.between(1, 5), pixels.shape)
        return pixels.clip(0, 255).astype(np.uint8)

    def noise(self, grain: int) -> np.ndarray:
        """(HEIGHT, WIDTH) smooth noise, in blobs of about `grain` pixels."""
        coarse = self.rng.normal(size=(HEIGHT // grain, WIDTH // grain))
        return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
