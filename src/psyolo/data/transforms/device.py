"""Rendering of training samples with tensor operations, for images that are resident on a GPU.

Every function reproduces an OpenCV operation of the host loader to within rounding, and none synchronizes.
Images are RGB uint8 [..., height, width, 3].
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from psyolo.data.image_io import PAD_VALUE

_RGB_TO_GRAY = (0.299, 0.587, 0.114)
# Linear sRGB to CIE XYZ and back, with XYZ relative to the D65 white point.
_RGB_TO_XYZ = ((0.433953, 0.376219, 0.189828), (0.212671, 0.71516, 0.072169), (0.017758, 0.109477, 0.872765))
_XYZ_TO_RGB = (
    (3.079933, -1.53715, -0.542782),
    (-0.921235, 1.875991, 0.045244),
    (0.052891, -0.204043, 1.151152),
)
_CLAHE_GRID_SIZE = 8


def warp_tiles(pixels: Tensor, image_table: Tensor, tiles: Tensor, size: int) -> Tensor:
    """Return samples [batch, size, size, 3], each sampled bilinearly from its tiles.

    `pixels` [pixel_count, 3] holds all images, and `image_table` [image_count, 3] each one's first pixel,
    width and height. `tiles` [batch, tile_count, 8] is described by `project_tiles`.
    """
    y, x = torch.arange(size, device=pixels.device)[:, None], torch.arange(size, device=pixels.device)
    tiles = tiles[..., None, None]
    is_covered = torch.zeros((), dtype=torch.bool, device=pixels.device)
    tile_indices = torch.zeros((), dtype=torch.int64, device=pixels.device)
    for index, tile in enumerate(tiles.unbind(1)):
        is_inside = (x >= tile[:, 1]) & (x < tile[:, 3]) & (y >= tile[:, 2]) & (y < tile[:, 4])
        is_covered, tile_indices = is_covered | is_inside, torch.where(is_inside, index, tile_indices)

    def select_tile(values: Tensor) -> Tensor:
        """Per-tile values [batch, tile_count, size or 1, size or 1] to per-pixel values."""
        if values.shape[1] == 1:
            return values[:, 0]
        return values.expand(-1, -1, size, size).gather(1, tile_indices[:, None])[:, 0]

    image_indices, left, top, _, _, shift_x, shift_y, zoom = tiles.unbind(2)
    first_pixel, width, height = image_table[image_indices.long()].unbind(-1)
    source_x = ((x - left - shift_x) / zoom).clamp(min=0).minimum(width - 1)
    source_y = ((y - top - shift_y) / zoom).clamp(min=0).minimum(height - 1)
    columns = [select_tile(index.long()) for index in (source_x, source_x.ceil())]
    rows = [select_tile(first_pixel + index.long() * width) for index in (source_y, source_y.ceil())]
    weight_x, weight_y = (select_tile(position.frac())[..., None] for position in (source_x, source_y))
    upper, lower = (
        torch.lerp(pixels[row + columns[0]].float(), pixels[row + columns[1]].float(), weight_x)
        for row in rows
    )
    return torch.where(is_covered[..., None], torch.lerp(upper, lower, weight_y).round(), PAD_VALUE).byte()


def scale_hsv_and_flip(images: Tensor, parameters: Tensor) -> Tensor:
    """Scale hue, saturation and value on OpenCV's 8-bit scale, and mirror.

    `parameters` [batch, 4] has the three gains, and 1 for a mirrored image.
    """
    hsv_gains, is_flipped = parameters[:, :3], parameters[:, 3] > 0
    red, green, blue = torch.where(is_flipped[:, None, None, None], images.flip(2), images).float().unbind(-1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    hue = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hsv = (
        (30 * hue / chroma.clamp(min=1) + 0.5).floor() % 180,
        (255 * chroma / value.clamp(min=1)).round(),
        value,
    )
    hue, saturation, value = (
        (channel * gain[:, None, None] + 1e-4).floor().clamp(max=255)[..., None]
        for channel, gain in zip(hsv, hsv_gains.unbind(1), strict=True)
    )
    sector = (hue / 30 + torch.arange(5, 0, -2, device=images.device)) % 6
    return (value * (1 - saturation / 255 * sector.minimum(4 - sector).clamp(0, 1))).round().byte()


def _blur_image(image: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    kernel_size = int(arguments["kernel"])
    padded = F.pad(image.permute(2, 0, 1).float(), [kernel_size // 2] * 4, "reflect")
    return F.avg_pool2d(padded, kernel_size, 1).round().permute(1, 2, 0)


def _median_blur_image(image: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    kernel_size = int(arguments["kernel"])
    padded = F.pad(image.permute(2, 0, 1).float(), [kernel_size // 2] * 4, "replicate").byte()
    windows = padded.unfold(1, kernel_size, 1).unfold(2, kernel_size, 1).permute(3, 4, 1, 2, 0).flatten(0, 1)
    # A binary search over the 8 bits, since torch.median launches a thread block per window.
    median = torch.zeros_like(image)
    for bit in reversed(range(8)):
        candidate = median + (1 << bit)
        count = (windows >= candidate).view(torch.uint8).sum(0, dtype=torch.uint8)
        median = torch.where(count > len(windows) // 2, candidate, median)
    return median


def _convert_to_gray(image: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    return _mix_channels(image.float(), (_RGB_TO_GRAY,)).round().expand_as(image)


def _apply_clahe(image: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """Equalize the lightness of CIELAB."""
    rgb = image / 255
    xyz = _mix_channels(torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92), _RGB_TO_XYZ)
    roots = torch.where(xyz > 0.008856, xyz ** (1 / 3), 7.787 * xyz + 16 / 116)
    lightness = ((116 * roots[..., 1] - 16) * 2.55).round().long().clamp(0, 255)
    equalized = _equalize_locally(lightness, float(arguments["clip_limit"]))
    # a* and b* are differences of the roots, so a common offset changes the lightness alone.
    roots = roots + ((equalized / 2.55 + 16) / 116 - roots[..., 1])[..., None]
    rgb = _mix_channels(torch.where(roots > 6 / 29, roots**3, (roots - 16 / 116) / 7.787), _XYZ_TO_RGB).clamp(
        0, 1
    )
    return (255 * torch.where(rgb > 0.0031308, 1.055 * rgb ** (1 / 2.4) - 0.055, 12.92 * rgb)).round()


def _equalize_locally(values: Tensor, clip_limit: float) -> Tensor:
    """CLAHE of int64 `values` [size, size] in 0..255, where `size` is a multiple of the grid size."""
    grid_size, cell_size = _CLAHE_GRID_SIZE, len(values) // _CLAHE_GRID_SIZE
    cells = values.view(grid_size, cell_size, grid_size, cell_size).transpose(1, 2).flatten(2)
    histograms = values.new_zeros(grid_size, grid_size, 256).scatter_add_(2, cells, torch.ones_like(cells))
    histograms = histograms.clamp(max=max(int(clip_limit * cell_size**2 / 256), 1))
    excess = cell_size**2 - histograms.sum(2, keepdim=True)
    bins, step = torch.arange(256, device=values.device), 256 // (excess % 256).clamp(min=1)
    histograms += excess // 256 + ((bins % step == 0) & (bins // step < excess % 256))
    tables = (histograms.cumsum(2) * (255 / cell_size**2)).round()

    position = (torch.arange(len(values), device=values.device) / cell_size - 0.5).clamp(0, grid_size - 1)
    first, second, weight = position.long(), position.ceil().long(), position.frac()
    upper, lower = (
        torch.lerp(tables[row[:, None], first, values], tables[row[:, None], second, values], weight)
        for row in (first, second)
    )
    return torch.lerp(upper, lower, weight[:, None]).round()


def _mix_channels(image: Tensor, matrix: tuple[tuple[float, float, float], ...]) -> Tensor:
    """Scalar coefficients, because copying a matrix to the device would synchronize."""
    first, second, third = image.unbind(-1)
    return torch.stack([(first * a).add(second, alpha=b).add(third, alpha=c) for a, b, c in matrix], -1)


# (image [size, size, 3], the arguments that albumentations drew) -> an image of integers in 0..255
DEVICE_TRANSFORMS: dict[str, Callable[[Tensor, Mapping[str, Any]], Tensor]] = {
    "Blur": _blur_image,
    "MedianBlur": _median_blur_image,
    "ToGray": _convert_to_gray,
    "CLAHE": _apply_clahe,
}
